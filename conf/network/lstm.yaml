# @package _global_
# An LSTM after the hidden layers of the policy and of each critic.
algo:
  lstm_size: 32
