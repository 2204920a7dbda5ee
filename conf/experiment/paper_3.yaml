# @package _global_
# cpid-run -m experiment=paper_3
# The paper's Figure 3: I and PI control under several limits.
defaults:
  - override /algo: pid_lagrangian
  - override /env: SafetyDoggoButton1

total_steps: 10_000_000
algo:
  # Every curve tracks the limit itself.
  calibrate: false
  eval_episodes: 250
  action_mode: stochastic
runs:
  - label=Paper gains=paper cost_limit=50,75,100 kp=0,0.1
  - label=Default cost_limit=50,75,100
