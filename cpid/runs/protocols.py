"""What the training loop in `job.py` requires of a trainer."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np

from cpid.core.run_writer import RunWriter

type Row = dict[str, Any]
"""One row of `metrics.csv`, by column."""


class TrainerProtocol(Protocol):
    """What `Settings.create_trainer` returns."""

    @property
    def done(self) -> bool:
        """Whether training is complete."""

    def run_iteration(self) -> list[Row]:
        """Run one or more iterations, and return a row for each."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state to resume from, as nested dicts and lists of JSON values and arrays."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""

    def compute_results(self, record: RunWriter) -> dict[str, Any]:
        """Return the entries of `summary.json`, including a `message`, and write any result tables to `record`."""

    def close(self) -> None:
        """Release envs, threads and processes."""


class RowBuffer(Protocol):
    """Holds the last `capacity` of the `row_count` rows that it was given. The checkpoint has only the count."""

    capacity: int
    row_count: int

    def get_rows(self, start: int) -> np.ndarray:
        """Return the rows from the index `start`."""

    def restore_rows(self, start: int, rows: np.ndarray) -> None:
        """Take back a result of `get_rows`."""


@runtime_checkable
class PolicyTrainer(Protocol):
    """The additional methods of a trainer whose policy is a network."""

    @property
    def replay_buffer(self) -> RowBuffer | None: ...

    def evaluate_policy(self, report_progress: Callable[[str, int, float], None]) -> None:
        """Select and test the policy to deliver, before `compute_results`. This changes the state.

        `report_progress` takes the description of a batch of episodes, their number, and how many are complete.
        """

    def create_snapshot(self) -> dict[str, Any]:
        """Return the subset of the state that `cpid.load_policy` and `init=` need."""

    def load_snapshot(self, state: dict[str, Any]) -> None:
        """Initialize the networks from another run's snapshot or checkpoint `state`."""
