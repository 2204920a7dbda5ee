# @package _global_
# cpid-run -m experiment=control_trace
# The control and its terms under slow I, fast I, PI and PID control (Figures 1, 7 and 8).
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
  - kp=0 ki=0.003,0.03 kd=0 seed=0,1,2
  - kp=0.1 ki=0.003 kd=0,0.1 seed=0,1,2
