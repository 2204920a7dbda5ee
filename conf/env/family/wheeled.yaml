# Point, Car and Racecar, which learn to drive within a few iterations, before λ could rise.
defaults:
  - navigation
  - _self_

on_policy:
  action_repeat: 4
  initial_log_std: -0.4
  head_start: 1
# A small trust region damps the baselines' oscillation on the Circle tasks.
when:
  algo=trpo_pid: &trpo
    on_policy: {kl_limit: 0.01}
  algo=trpo_lagrangian: *trpo
  algo=focops:
    on_policy: {kl_limit: 0.005}
  algo=cup:
    on_policy: {head_start: 0.2, kl_limit: 0.005}
