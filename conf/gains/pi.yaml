# Proportional-integral control of the multiplier.
name: pi
kp: 0.1
ki: 0.003
