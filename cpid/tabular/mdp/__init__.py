"""Finite MDPs: the model, the built-in examples, and the readers of arrays and files."""
