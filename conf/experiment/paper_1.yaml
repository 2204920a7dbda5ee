# @package _global_
# cpid-run -m experiment=paper_1
# The paper's Figure 1: cost and λ under I and under PID control.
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
  - label=Paper gains=paper kp=0
  - label=Paper gains=paper kd=0.1 algo.d_smoothing=0.9 algo.d_delay=15
  - label=Default
