# @package _global_
# cpid-run -m experiment=vi_garnets
# Gain adaptation on 100 Garnets, for each step size η.
defaults:
  - override /algo: pid_vi

max_iterations: 3000
algo:
  instances: 100
runs:
  - task=evaluation,control env=Garnet algo=vi
  - task=evaluation,control env=Garnet gains=adaptive algo.eta=0.001,0.005,0.01,0.02,0.05,0.1
