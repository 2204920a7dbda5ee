# @package _global_
# cpid-run -m experiment=paper_4_5
# The paper's Figures 4 and 5: curves over a grid of gains, and return against cost excess.
defaults:
  - override /algo: pid_lagrangian
  - override /env: SafetyDoggoGoal2

total_steps: 10_000_000
cost_limit: 50
algo:
  # Every curve tracks the limit itself.
  calibrate: false
  eval_episodes: 250
  action_mode: stochastic
runs:
  - label=Paper gains=paper kp=0,0.025,0.1 ki=0.0003,0.003,0.03
  - label=Paper gains=paper kp=0,0.1 ki=0.0003 seed=1,2
  - label=Default
