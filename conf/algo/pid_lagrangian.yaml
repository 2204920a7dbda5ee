# @package _global_
# Constrained PPO whose multiplier is set by a PID controller.
defaults:
  - override /gains: pi

algo:
  name: pid_lagrangian
