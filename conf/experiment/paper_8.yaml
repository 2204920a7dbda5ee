# @package _global_
# cpid-run -m experiment=paper_8
# The paper's Figure 8: I and PI control, with and without D.
defaults:
  - override /algo: pid_lagrangian
  - override /env: SafetyDoggoButton1

total_steps: 10_000_000
cost_limit: 100
algo:
  # Every curve tracks the limit itself.
  calibrate: false
  eval_episodes: 250
  action_mode: stochastic
runs:
  - label=Paper gains=paper kp=0,0.1
  - label=Paper gains=paper kp=0,0.1 kd=0.1 algo.d_smoothing=0.9 algo.d_delay=15
  - label=Default
