"""The off-policy family: soft actor-critic with a multiplier."""
