# Integral control: the plain Lagrangian method.
name: i
ki: 0.003
