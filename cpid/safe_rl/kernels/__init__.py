"""numba kernels of the learner. They have their own directory because any change in it invalidates their cache."""
