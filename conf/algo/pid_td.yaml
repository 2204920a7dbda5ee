# @package _global_
# PID TD learning.
defaults:
  - override /env: ChainWalk

algo:
  name: pid_td
