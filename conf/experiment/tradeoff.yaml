# @package _global_
# cpid-run -m experiment=tradeoff
# Return against cost on PointGoal1: the delivered policies at limits from 1 to 50, with the default settings.
# Seeds from 50 are reserved for scoring, so do not tune on them.
defaults:
  - override /algo: pid_lagrangian
  - override /env: SafetyPointGoal1

runs:
  - cost_limit=1,5,10,25,50 seed=50,51,52
