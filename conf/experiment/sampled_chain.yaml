# @package _global_
# cpid-run -m experiment=sampled_chain
# TD learning and Q-learning against their PID forms, on the PID TD paper's Chain Walk.
algo:
  runs: 200
env:
  forward: 0.2
  backward: 0.7
  reward_on_arrival: true
runs:
  - env=ChainWalk algo=td,q_learning
  - env=ChainWalk algo=pid_td,pid_q_learning gains=fixed,adaptive
