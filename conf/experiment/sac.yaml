# @package _global_
# cpid-run -m experiment=sac
# SAC-PID with the default settings, for its table in docs/benchmarks.md. Each job takes 3 to 8 minutes of one core.
defaults:
  - override /algo: sac_pid

runs:
  - env=SafetyHalfCheetahVelocity,SafetyHopperVelocity,SafetyWalker2dVelocity,SafetyAntVelocity seed=50,51,52
  - env=SafetyPointGoal1 seed=50,51,52
