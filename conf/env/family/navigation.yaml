# The defaults of all navigation tasks. `when` adds to them for one robot, algo or engine.
discount: 0.994
total_steps: 10_000_000
num_envs: 256
on_policy:
  batch_size: 20480
  minibatch_size: 4096
  policy_passes: 3
  critic_passes: 1
  optimiser: soap
  momentum: 0.8
  # Noise that shrinks early makes each later step too large for it.
  bias_rate: 0.4
  learning_rate: 0.0017
  decay_power: 1
  critic_learning_rate: 0.003
  gae_lambda: 0.97
  unheld_share: 0.15
  lidar_power: 8
  normaliser_share: 1
  predict: true
  prediction_gain: 3
  balance: false
  scale_gains: false
  kl_limit: 0.02
  excess_gain: 10
  penalty: 10
off_policy:
  batch_size: 4096
  minibatch_size: 256
  update_ratio: 0.03125
  learning_starts: 2000
  buffer_size: 250_000
  action_repeat: 4
  unheld_share: 0
  lidar_power: 8
  learning_rate: 0.001
  critic_learning_rate: 0.001
  decay_power: 1
  normaliser_share: 0.5
  balance: false
  scale_gains: false
  max_integral_error: 1
  p_smoothing: 0.8
  # The policy follows the critics within an iteration, so it needs a weaker λ than PPO's.
  cost_weight: 0.2
  max_lambda: 20
when:
  algo=off_policy:
    total_steps: 1_000_000
    num_envs: 16
  engine=official:
    num_envs: 4
  # A step towards reward raises the cost faster than a recovery step lowers it, so CPO settles above its target.
  algo=cpo:
    on_policy: {excess_gain: 20, margin: 0.15}
