"""Methods that use the transition model. Start reading at `pid_vi.py`."""
