# @package _global_
# cpid-run -m experiment=sampled_cliff
# TD learning and Q-learning against their PID forms, on the PID TD paper's Cliff Walk.
algo:
  runs: 200
runs:
  - env=CliffWalk algo=td,q_learning
  - env=CliffWalk algo=pid_td,pid_q_learning gains=fixed,adaptive
