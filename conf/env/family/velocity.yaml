# The defaults on the velocity tasks. Env steps are expensive, so each batch gets more gradient steps.
# At a discount of 0.99 Hopper often settles for a sprint and a fall, and at 0.998 for standing still.
discount: 0.993
total_steps: 10_000_000
num_envs: 64
on_policy:
  batch_size: 8192
  minibatch_size: 1024
  policy_passes: 3
  critic_passes: 2
  critic_minibatch_size: 1024
  optimiser: soap
  learning_rate: 0.001
  critic_learning_rate: 0.002
  gae_lambda: 0.95
  # A gait just under a speed limit is delicate: late steps make it fall, and a drifting normalizer makes it speed.
  decay_power: 1.5
  normaliser_share: 0.5
  # Once the action noise is small, a burst of large updates can undo the gait.
  max_kl: 0.05
  predict: true
  balance: true
  scale_gains: false
  kl_limit: 0.02
  excess_gain: 10
  penalty: 2
off_policy:
  batch_size: 1024
  minibatch_size: 256
  update_ratio: 0.0625
  learning_starts: 4000
  buffer_size: 250_000
  hidden_sizes: [128, 128]
  learning_rate: 0.001
  critic_learning_rate: 0.001
  decay_power: 1
  normaliser_share: 0.5
  balance: false
  scale_gains: false
  max_integral_error: 1
  p_smoothing: 0.8
  # Under a strong early penalty Hopper learns to stand still, or to fall.
  cost_weight: 0.08
  max_lambda: 50
  # With less noise the critics lose track of where the speed limit is.
  final_entropy: -1.5
when:
  algo=off_policy:
    total_steps: 500_000
    num_envs: 8
    discount: 0.99
  engine=official:
    num_envs: 4
  algo=cpo:
    on_policy: {excess_gain: 20}
