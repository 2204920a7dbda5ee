# @package _global_
# Value iteration.
defaults:
  - override /env: ChainWalk

algo:
  name: vi
