# @package _global_
# cpid-run -m experiment=vi_two_gains
# Maps of the error and of the effective horizon over two gains, in control.
defaults:
  - override /algo: pid_vi

task: control
max_iterations: 500
runs:
  - algo.grid={kp:[0.6,1.4,100],kd:[-0.2,0.7,100]}
  - algo.grid={ki:[-0.5,2,100],kd:[-0.2,0.7,100]}
