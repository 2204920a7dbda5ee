# Every setting and its default is on the page docs/settings.md. The files here hold the defaults that depend on a group.
defaults:
  - env: SafetyPointGoal1
  - gains: null
  - multiplier: null
  - update: null
  - network: null
  - logger: null
  - algo: pid_lagrangian
  - _self_
  - experiment: null
  - override hydra/launcher: joblib
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# cpid generates the directory names if these are empty. Hydra writes no files.
hydra:
  output_subdir: null
  run:
    dir: ""
  sweep:
    dir: ""
    subdir: ""
