algo:
  name: pid_vi
  policy: 0
  log_error: null
  instances: null
  alpha: 0.05
  beta: 0.95
  eta: 0.05
  epsilon: 1.0e-20
  grid: null
env:
  name: ChainWalk
  start: null
  states: 50
  forward: 0.7
  backward: 0.1
  rewards: null
  reward_on_arrival: false
seed: 0
discount: 0.99
threads: null
task: evaluation
tolerance: 0.0
max_iterations: 3
gains: adaptive
kp: 1.0
ki: 0.0
kd: 0.0
