# @package _global_
# cpid-run -m experiment=phase_portrait
# Cost against λ under I, PI and PID control, on a small MDP whose optimum is known.
defaults:
  - override /algo: pid_lagrangian
  - override /env: ChainWalk

max_iterations: 150
ki: 0.01
runs:
  - kp=0 kd=0
  - kp=0.02 kd=0,0.08
