# @package _global_
# Soft actor-critic whose multiplier is set by a PID controller.
defaults:
  - override /gains: pi

algo:
  name: sac_pid
