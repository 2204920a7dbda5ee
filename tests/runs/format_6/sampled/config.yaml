format: 6
kind: sampled
algo:
  name: pid_td
  policy: 0
  runs: 2
  log_every: 32
  value_rate:
  - 0.18
  - 32.0
  integrator_rate:
  - 0.018
  - 48.0
  lag_rate:
  - 0.23
  - 200.0
  alpha: 0.12
  beta: 0.88
  eta: null
  epsilon: null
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
label: null
logger: null
task: evaluation
total_steps: 64
gains: fixed
kp: 1.0
ki: -0.67
kd: -0.23
