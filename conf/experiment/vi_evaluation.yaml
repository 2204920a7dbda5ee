# @package _global_
# cpid-run -m experiment=vi_evaluation
# The error of PID-VI under fixed gains, in policy evaluation on Chain Walk.
defaults:
  - override /algo: pid_vi

task: evaluation
tolerance: 0
max_iterations: 500
runs:
  - algo=vi
  - kp=1.2
  - ki=-0.4
  - kd=0.15
