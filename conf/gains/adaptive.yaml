# The paper's gain adaptation, from the given gains.
name: adaptive
