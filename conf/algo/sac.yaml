# Soft actor-critic with no constraint.
name: sac
