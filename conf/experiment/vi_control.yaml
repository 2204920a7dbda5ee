# @package _global_
# cpid-run -m experiment=vi_control
# The error of PID-VI under fixed gains, in control on Chain Walk.
defaults:
  - override /algo: pid_vi

task: control
tolerance: 0
max_iterations: 500
runs:
  - algo=vi
  - kp=1.2
  - ki=0.75
  - kd=0.4
  - ki=0.75 kd=0.4
  - ki=0.7 kd=0.2
