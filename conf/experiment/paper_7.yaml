# @package _global_
# cpid-run -m experiment=paper_7
# The paper's Figure 7: a low K_I with and without P, and a high K_I.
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
  - label=Paper gains=paper kp=0,0.1 ki=0.0003
  - label=Paper gains=paper kp=0 ki=0.03
  - label=Default
