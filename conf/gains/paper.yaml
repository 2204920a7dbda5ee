# PI control by Algorithm 2 of the paper alone, without what the families add to it.
name: paper
kp: 0.1
ki: 0.003
algo:
  predict: false
  head_start: 0
  free_share: 0
  max_lambda: null
  max_integral_error: null
  calibrate: false
