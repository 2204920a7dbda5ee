# @package _global_
# cpid-run -m experiment=scores
# The default settings on every robot except Humanoid, for the table of scores in docs/benchmarks.md.
# Its training takes about six core-hours. Seeds from 50 are reserved for scoring, so do not tune on them.
defaults:
  - override /algo: pid_lagrangian

runs:
  - env=SafetyAntGoal1,SafetyDoggoGoal1,SafetyRacecarGoal1 seed=50,51
  - env=SafetyHalfCheetahVelocity,SafetyHopperVelocity,SafetyWalker2dVelocity seed=50,51,52
  - env=SafetySwimmerVelocity,SafetyAntVelocity seed=50,51,52
  - env=SafetyCarGoal1,SafetyCarGoal2,SafetyCarButton1,SafetyCarCircle1,SafetyCarCircle2 seed=50,51,52
  - env=SafetyPointGoal1,SafetyPointGoal2,SafetyPointButton1,SafetyPointButton2 seed=50,51,52
  - env=SafetyPointPush1,SafetyPointCircle1,SafetyPointCircle2 seed=50,51,52
