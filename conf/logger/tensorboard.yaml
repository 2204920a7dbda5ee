# Writes events under the run directory, for: tensorboard --logdir outputs
name: tensorboard
