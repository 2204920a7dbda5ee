format: 2
kind: planning
algo:
  name: policy_iteration
  policy: null
  log_error: null
env:
  name: Grid
  start: null
  side: 4
  slip: 0.2
seed: 0
discount: 1.0
threads: null
label: null
logger: null
task: control
tolerance: 0.0
max_iterations: 1
