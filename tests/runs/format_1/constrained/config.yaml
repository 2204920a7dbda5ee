algo:
  name: pid_lagrangian
  clamp_integral: true
  initial_lambda: 0.0
  max_lambda: null
  limit_changes: []
  step_size: 8.0
  p_smoothing: 0.0
  d_smoothing: 0.0
  d_delay: 1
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
gains: pi
kp: 0.1
ki: 0.01
kd: 0.0
cost_limit: null
max_iterations: 3
