algo:
  name: pid_td
  policy: 0
  runs: 2
  log_every: 32
  value_rate:
  - 1.0
  - 100.0
  integrator_rate:
  - 0.25
  - 100.0
  lag_rate:
  - 0.25
  - 100.0
  alpha: 0.95
  beta: 0.05
  eta: 1.0e-07
  epsilon: 0.1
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
total_steps: 64
gains: adaptive
kp: 1.0
ki: 0.0
kd: 0.0
