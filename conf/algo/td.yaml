# @package _global_
# TD learning of a policy's values.
defaults:
  - override /env: ChainWalk

algo:
  name: td
