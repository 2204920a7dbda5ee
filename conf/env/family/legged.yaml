# Ant and Doggo, which must learn to walk first.
defaults:
  - navigation
  - _self_

total_steps: 30_000_000
num_envs: 128
on_policy:
  action_repeat: 2
  hidden_sizes: [128, 128]
  initial_log_std: -0.9
  learning_rate: 0.0007
  bias_rate: 0.5
  # Under an early penalty, the easiest way to be safe is to stand still.
  free_share: 0.2
  # The cost falls for millions of steps, and no faster under a larger λ, which would only cause integral windup.
  max_lambda: 6
when:
  # Its step lasts five times as long as Doggo's, and a repeated or noisy action flips it over.
  robot=Ant:
    on_policy: {action_repeat: 1, initial_log_std: -1.6, learning_rate: 0.0005}
