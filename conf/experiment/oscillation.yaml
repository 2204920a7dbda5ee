# @package _global_
# cpid-run -m experiment=oscillation
# I, PI and PID control on the task where the cost oscillates most.
defaults:
  - override /algo: pid_lagrangian
  - override /env: SafetyPointCircle1

algo:
  # Every curve tracks the limit itself.
  calibrate: false
  eval_episodes: 250
  action_mode: stochastic
runs:
  - label=Paper gains=paper kp=0 seed=0,1,2
  - label=Paper gains=paper kd=0,0.1 seed=0,1,2
  - label=Default seed=0,1,2
