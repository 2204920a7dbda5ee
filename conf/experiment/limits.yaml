# @package _global_
# cpid-run -m experiment=limits
# Curves under I and PI control at three cost limits (PID-Lagrangian paper, Figure 3).
defaults:
  - override /algo: pid_lagrangian

total_steps: 4_000_000
algo:
  # Every curve tracks the limit itself.
  calibrate: false
  eval_episodes: 250
  action_mode: stochastic
  predict: false
  head_start: 0
runs:
  - cost_limit=10,25,40 kp=0,0.1 seed=0,1,2
