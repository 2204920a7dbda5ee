# @package _global_
# PID Q-learning.
defaults:
  - override /env: ChainWalk

algo:
  name: pid_q_learning
