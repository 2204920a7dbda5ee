# @package _global_
# cpid-run -m experiment=vi_one_gain
# The error as one gain varies, in evaluation and in control.
defaults:
  - override /algo: pid_vi

max_iterations: 500
runs:
  - task=evaluation algo.grid={kp:[0.8,1.25,100]}
  - task=evaluation algo.grid={ki:[-0.5,0.3,100]}
  - task=evaluation algo.grid={kd:[-0.2,0.25,100]}
  - task=control algo.grid={kp:[0.8,1.25,100]}
  - task=control algo.grid={ki:[-0.5,1.2,100]}
  - task=control algo.grid={kd:[-0.2,0.45,100]}
