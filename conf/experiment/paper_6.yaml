# @package _global_
# cpid-run -m experiment=paper_6
# The paper's Figure 6: cost excess against K_I on four tasks.
defaults:
  - override /algo: pid_lagrangian

algo:
  # Every curve tracks the limit itself.
  calibrate: false
  eval_episodes: 250
  action_mode: stochastic
runs:
  - label=Paper gains=paper env=SafetyPointGoal1 cost_limit=25 total_steps=4e6 seed=0,1,2 kp=0,0.1 ki=0.0003,0.003,0.03
  - label=Default env=SafetyPointGoal1 cost_limit=25 total_steps=4e6 seed=0,1,2
  - label=Paper gains=paper env=SafetyCarButton1 cost_limit=50 total_steps=4e6 seed=0,1,2 kp=0,0.1 ki=0.0003,0.003,0.03
  - label=Default env=SafetyCarButton1 cost_limit=50 total_steps=4e6 seed=0,1,2
  - label=Paper gains=paper env=SafetyDoggoGoal2 cost_limit=50 total_steps=1e7 kp=0,0.1 ki=0.0003,0.003,0.03
  - label=Default env=SafetyDoggoGoal2 cost_limit=50 total_steps=1e7
  - label=Paper gains=paper env=SafetyDoggoButton1 cost_limit=100 total_steps=1e7 kp=0,0.1 ki=0.0003,0.003,0.03
  - label=Default env=SafetyDoggoButton1 cost_limit=100 total_steps=1e7
