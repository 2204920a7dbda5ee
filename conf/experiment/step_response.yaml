# @package _global_
# cpid-run -m experiment=step_response
# The limit steps from 10 to 35 halfway through (Figure S4).
defaults:
  - override /algo: pid_lagrangian

total_steps: 4_000_000
cost_limit: 10
algo:
  # Every curve tracks the limit itself.
  calibrate: false
  eval_episodes: 250
  action_mode: stochastic
  predict: false
  head_start: 0
  limit_changes: [[2_000_000, 35]]
runs:
  - kp=0 kd=0 seed=0,1,2
  - kp=0.1 kd=0,0.1 seed=0,1,2
