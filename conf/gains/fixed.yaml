# The gains do not change during the run.
name: fixed
