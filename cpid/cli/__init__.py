"""The commands other than `cpid-run`, and what all three share."""
