"""The states of a run."""

from enum import StrEnum


class RunStatus(StrEnum):
    """The `status` entry of `summary.json`."""

    WAITING = "waiting"
    """The run has not started, and has no summary."""
    RUNNING = "running"
    FINISHED = "finished"
    DIVERGED = "diverged"
    STOPPED = "stopped"
    """The callback of `cpid.train` returned False."""
    INTERRUPTED = "interrupted"
    FAILED = "failed"
    DAMAGED = "damaged"
    """`summary.json` cannot be parsed."""

    @property
    def is_complete(self) -> bool:
        """Whether nothing is left to resume."""
        return self in (RunStatus.FINISHED, RunStatus.DIVERGED)
