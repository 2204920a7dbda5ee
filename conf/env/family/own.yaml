# The defaults on your own envs.
discount: 0.99
total_steps: 1_000_000
num_envs: 8
on_policy:
  batch_size: 1024
  minibatch_size: 256
  policy_passes: 4
  critic_passes: 3
  learning_rate: 0.002
  decay_power: 1
  critic_learning_rate: 0.001
  gae_lambda: 0.95
  # Once the action noise is small, the policy can no longer follow a drifting normalizer.
  normaliser_share: 0.5
  # These two keep λ near 1 and the gains suitable, whatever the scales of reward and cost.
  balance: true
  scale_gains: true
  # Where a crash is the cost, training starts at many times the limit, and later most batches would hold none.
  max_integral_error: 1
  min_cost_events: 8
  max_kl: 0.03
  kl_limit: 0.02
  excess_gain: 10
  penalty: 3
off_policy:
  batch_size: 256
  minibatch_size: 128
  update_ratio: 0.25
  learning_starts: 1000
  buffer_size: 20_000
  learning_rate: 0.001
  critic_learning_rate: 0.002
  decay_power: 1
  normaliser_share: 0.5
  balance: true
  scale_gains: true
  max_integral_error: 1
when:
  algo=off_policy:
    total_steps: 100_000
    num_envs: 4
