# @package _global_
# cpid-run -m experiment=against_integral
# The default controller against integral control at two gains, and against the paper's PI and PID control.
# All share one learner, one initial λ and one calibration margin. An entry's `gains=paper` takes precedence over
# this file's `algo` section, so each entry repeats the two settings that it would turn off.
defaults:
  - override /algo: pid_lagrangian

algo:
  calibration_margin: 0.25
runs:
  - >-
    env=SafetyPointGoal1,SafetyPointGoal2,SafetyPointCircle1,SafetyCarGoal1 seed=50,51,52,53,54
    algo.head_start=1 algo.calibrate=true label=I gains=paper kp=0 ki=0.01,0.03
  - >-
    env=SafetyPointGoal1,SafetyPointGoal2,SafetyPointCircle1,SafetyCarGoal1 seed=50,51,52,53,54
    algo.head_start=1 algo.calibrate=true label=PI gains=paper
  - >-
    env=SafetyPointGoal1,SafetyPointGoal2,SafetyPointCircle1,SafetyCarGoal1 seed=50,51,52,53,54
    algo.head_start=1 algo.calibrate=true label=PID gains=paper kd=0.1 algo.d_smoothing=0.9 algo.d_delay=15
  - >-
    env=SafetyPointGoal1,SafetyPointGoal2,SafetyPointCircle1,SafetyCarGoal1 seed=50,51,52,53,54
    algo.head_start=1 algo.calibrate=true label=Default
