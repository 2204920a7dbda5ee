# Integral control for CUP, whose projection multiplies ν by about 6.
name: slow_i
ki: 0.001
