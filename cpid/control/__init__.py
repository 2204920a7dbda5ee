"""Rules for the Lagrange multiplier."""
