# Written by scripts/benchmarks/tune_sampled.py. Each M is a multiple of the horizon 1 / (1 − γ).
ChainWalk:
  td:
    value_rate: [0.37, 0.59]
  pid_td:
    value_rate: [0.18, 0.32]
    integrator_rate: [0.018, 0.48]
    lag_rate: [0.23, 2.0]
    alpha: 0.12
    beta: 0.88
    ki: -0.67
    kd: -0.23
  q_learning:
    value_rate: [0.7, 1.4]
  pid_q_learning:
    value_rate: [0.7, 1.4]
    integrator_rate: [0.1, 1.0]
    lag_rate: [0.1, 1.0]
    alpha: 0.13
    beta: 0.87
    ki: 0.0
    kd: 0.0
ChainWalk of the PID TD paper:
  td:
    value_rate: [0.35, 0.59]
  pid_td:
    value_rate: [0.15, 0.3]
    integrator_rate: [0.067, 3.1]
    lag_rate: [0.091, 24.0]
    alpha: 0.035
    beta: 0.965
    ki: -0.67
    kd: 0.11
  q_learning:
    value_rate: [0.61, 1.7]
  pid_q_learning:
    value_rate: [0.61, 1.7]
    integrator_rate: [0.1, 1.0]
    lag_rate: [0.1, 1.0]
    alpha: 0.13
    beta: 0.87
    ki: 0.0
    kd: 0.0
CliffWalk:
  td:
    value_rate: [0.99, 1.1]
  pid_td:
    value_rate: [0.24, 0.11]
    integrator_rate: [0.16, 0.23]
    lag_rate: [0.9, 0.21]
    alpha: 0.11
    beta: 0.89
    ki: 5.67
    kd: 0.25
  q_learning:
    value_rate: [1.0, 4.3]
  pid_q_learning:
    value_rate: [0.42, 2.2]
    integrator_rate: [0.43, 0.44]
    lag_rate: [0.28, 15.0]
    alpha: 0.67
    beta: 0.33
    ki: 1.13
    kd: 0.02
Garnet:
  td:
    value_rate: [0.91, 1.4]
  pid_td:
    value_rate: [0.31, 0.36]
    integrator_rate: [0.037, 62.0]
    lag_rate: [0.24, 2.6]
    alpha: 0.26
    beta: 0.74
    ki: 2.12
    kd: 0.15
  q_learning:
    value_rate: [0.52, 3.7]
  pid_q_learning:
    value_rate: [0.52, 3.7]
    integrator_rate: [0.1, 1.0]
    lag_rate: [0.1, 1.0]
    alpha: 0.13
    beta: 0.87
    ki: 0.0
    kd: 0.0
Grid:
  td:
    value_rate: [0.98, 1.3]
  pid_td:
    value_rate: [0.38, 0.22]
    integrator_rate: [0.65, 0.53]
    lag_rate: [0.58, 11.0]
    alpha: 0.064
    beta: 0.936
    ki: 2.82
    kd: 0.39
  q_learning:
    value_rate: [1.0, 0.49]
  pid_q_learning:
    value_rate: [0.36, 0.31]
    integrator_rate: [0.016, 22.0]
    lag_rate: [0.57, 43.0]
    alpha: 0.11
    beta: 0.89
    ki: 2.61
    kd: -0.39
any other:
  td:
    value_rate: [0.85, 1.3]
  pid_td:
    value_rate: [0.81, 1.1]
    integrator_rate: [0.017, 1.4]
    lag_rate: [0.69, 19.0]
    alpha: 0.16
    beta: 0.84
    ki: 0.17
    kd: -0.08
  q_learning:
    value_rate: [1.0, 3.5]
  pid_q_learning:
    value_rate: [1.0, 3.5]
    integrator_rate: [0.1, 1.0]
    lag_rate: [0.1, 1.0]
    alpha: 0.13
    beta: 0.87
    ki: 0.0
    kd: 0.0
