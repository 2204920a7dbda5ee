format: 2
kind: planning
algo:
  name: policy_iteration
  policy: uniform
  log_error: null
env:
  name: Grid
  start: null
  side: 8
  slip: 0.2
seed: 0
discount: 0.999
threads: null
label: null
logger: null
task: evaluation
tolerance: 0.0
max_iterations: 2
