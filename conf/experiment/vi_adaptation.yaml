# @package _global_
# cpid-run -m experiment=vi_adaptation
# Gain adaptation on Chain Walk: the error and the gains.
defaults:
  - override /algo: pid_vi

tolerance: 0
max_iterations: 2000
runs:
  - task=evaluation,control algo=vi
  - task=evaluation,control gains=adaptive algo.eta=0.05
