"""Composing settings with Hydra, and checking them."""
