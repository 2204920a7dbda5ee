"""Finite MDPs in `mdp/`, and the methods that solve them in `planning/` and `learning/`."""
