# PPO with no constraint.
name: ppo
