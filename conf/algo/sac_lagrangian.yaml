# @package _global_
# Soft actor-critic whose multiplier is the integral of the cost's excess.
defaults:
  - override /gains: i

algo:
  name: sac_lagrangian
