# @package _global_
# PID value iteration.
defaults:
  - override /env: ChainWalk

algo:
  name: pid_vi
