# @package _global_
# TRPO whose multiplier is set by a PID controller.
defaults:
  - override /gains: pi

algo:
  name: trpo_pid
