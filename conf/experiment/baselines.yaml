# @package _global_
# cpid-run -m experiment=baselines
# Every constrained on-policy method on five tasks.
total_steps: 4_000_000
runs:
  - >-
    env=SafetyPointGoal1,SafetyPointButton1,SafetyPointCircle1,SafetyCarGoal1,SafetyHalfCheetahVelocity
    algo=pid_lagrangian,lagrangian,trpo_pid,trpo_lagrangian,cpo,focops,cup,p3o seed=0,1,2
