# @package _global_
# Constrained update projection.
defaults:
  - override /gains: slow_i

algo:
  name: cup
