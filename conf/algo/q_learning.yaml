# @package _global_
# Q-learning.
defaults:
  - override /env: ChainWalk

algo:
  name: q_learning
