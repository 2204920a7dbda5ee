"""The interface of a planning solver: its termination criterion, status codes and metrics."""

from typing import Any, NamedTuple, Protocol

import numpy as np

RUNNING, CONVERGED, AT_PRECISION_LIMIT, DIVERGED = range(4)
COLUMNS = ("backups", "residual", "error", "kp", "ki", "kd", "error_bound")
"""The columns of a metrics row, which describes the values after an iteration."""
DEFAULT_TOLERANCE = 1e-6
_NO_LIMIT = 1e150


class Tolerance(NamedTuple):
    """A solver stops at an error of `absolute`, or of `relative` times the largest |value| if that is smaller."""

    absolute: float
    """0 disables early termination."""
    relative: float = _NO_LIMIT

    def get_threshold(self, max_abs_value: float) -> float:
        return min(self.absolute, self.relative * max_abs_value)


NO_TOLERANCE = Tolerance(0.0)
"""Runs all iterations."""


def make_tolerance(tolerance: float | None) -> Tolerance:
    """Return the absolute `tolerance`, or the default absolute and relative tolerance if it is None."""
    return Tolerance(DEFAULT_TOLERANCE, DEFAULT_TOLERANCE) if tolerance is None else Tolerance(float(tolerance))


class Solver(Protocol):
    """An iterative solver of a finite MDP. `status` is an integer code, so that kernels can return it."""

    iteration: int
    status: int
    last_row: np.ndarray
    """The latest metrics row, ordered as `COLUMNS`."""

    @property
    def values(self) -> np.ndarray: ...

    @property
    def greedy_pairs(self) -> np.ndarray:
        """The (S,) pairs of the greedy policy."""

    def run_iterations(self, iterations: int) -> np.ndarray:
        """Run between 1 and `iterations` iterations, and return a metrics row for each."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def run_solver(solver: Solver, max_iterations: int) -> np.ndarray:
    """Run `solver` until it terminates or reaches `max_iterations`. Return all metrics rows, from the initial one."""
    blocks = [solver.last_row[None]]
    while solver.status == RUNNING and solver.iteration < max_iterations:
        blocks.append(solver.run_iterations(max_iterations - solver.iteration))
    return np.concatenate(blocks)


def get_status(tolerance: Tolerance, error_bound: float, max_abs_value: float, at_precision_limit: bool) -> int:
    """Return CONVERGED if `error_bound` is within `tolerance`, and otherwise AT_PRECISION_LIMIT or RUNNING."""
    if not tolerance.absolute:
        return RUNNING
    if error_bound <= tolerance.get_threshold(max_abs_value):
        return CONVERGED
    return AT_PRECISION_LIMIT if at_precision_limit else RUNNING
