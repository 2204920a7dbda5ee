# @package _global_
# Policy iteration with rough, accelerated evaluations: the fastest way to the solution.
defaults:
  - override /env: ChainWalk

algo:
  name: policy_iteration
