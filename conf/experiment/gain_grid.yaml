# @package _global_
# cpid-run -m experiment=gain_grid
# The gain grid, return against cost excess, and cost excess against K_I (Figures 4, 5 and 6).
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
  - kp=0,0.1 ki=0.0003,0.003,0.03 seed=0,1,2
