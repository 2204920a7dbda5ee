# @package _global_
# TRPO whose multiplier is the integral of the cost's excess.
defaults:
  - override /gains: i

algo:
  name: trpo_lagrangian
