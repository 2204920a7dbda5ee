# Weights & Biases. Any other key goes to wandb.init, as in logger.entity=my-lab or logger.mode=offline.
name: wandb
project: cpid
