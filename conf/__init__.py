"""Hydra config groups, installed as the package `cpid.conf`."""
