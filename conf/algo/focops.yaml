# @package _global_
# First-order constrained optimisation in policy space.
defaults:
  - override /gains: i

algo:
  name: focops
