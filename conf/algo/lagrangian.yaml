# @package _global_
# Constrained PPO whose multiplier is the integral of the cost's excess.
defaults:
  - override /gains: i

algo:
  name: lagrangian
