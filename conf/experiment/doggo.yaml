# @package _global_
# cpid-run experiment=doggo
# The paper's four-legged robot, under the paper's limit for its goal task.
defaults:
  - override /env: SafetyDoggoGoal1
  - override /algo: pid_lagrangian

cost_limit: 50
