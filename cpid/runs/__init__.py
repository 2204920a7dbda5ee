"""The job loop, the run directory, loggers and sweeps."""
