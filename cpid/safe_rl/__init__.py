"""Constrained PPO. `trainer.py` is the place to start reading."""
