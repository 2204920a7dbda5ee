"""The on-policy family: advantage estimation, the critics, and the call to an update rule."""
