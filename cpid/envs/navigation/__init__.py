"""The fast engine for the navigation tasks."""
