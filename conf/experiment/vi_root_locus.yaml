# @package _global_
# cpid-run -m experiment=vi_root_locus
# The roots of the error dynamics as one gain varies, in evaluation.
defaults:
  - override /algo: pid_vi

task: evaluation
max_iterations: 500
runs:
  - algo.grid={kp:[0.8,1.4,61]}
  - algo.grid={ki:[-0.8,0.8,81]}
  - algo.grid={kd:[-0.3,0.4,71]}
