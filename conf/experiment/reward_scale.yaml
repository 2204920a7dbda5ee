# @package _global_
# cpid-run -m experiment=reward_scale
# The paper's Figure 9: rewards scaled by 0.1, 1 and 10, without and with the balancing β.
defaults:
  - override /algo: pid_lagrangian

total_steps: 4_000_000
algo:
  # Every curve tracks the limit itself.
  calibrate: false
  eval_episodes: 250
  action_mode: stochastic
runs:
  - label=Paper gains=paper algo.advantages=raw algo.balance=false,true algo.reward_scale=0.1,1,10 seed=0,1,2
  - label=Default seed=0,1,2
