"""Migrates the stored state of a `Constraint`, for the trainers that have one."""

from typing import Any


def migrate_constraint(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 stores only the PID rule's state, which includes `value`, `limit` and `excess`."""
    return state if "rule" in state else state | {"updated": True, "rule": {"dict": list(map(list, state.items()))}}
