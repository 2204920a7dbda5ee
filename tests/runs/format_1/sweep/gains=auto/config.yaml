algo:
  name: pid_vi
  policy: 0
  log_error: null
  instances: null
  alpha: null
  beta: null
  eta: null
  epsilon: null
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
gains: auto
kp: null
ki: null
kd: null
