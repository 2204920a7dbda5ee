"""Names the columns of `metrics.csv` and the keys of the summary."""

from collections.abc import Iterable, Mapping
from typing import Any

from cpid.core.errors import UserError


def get_suffix(cost_name: str) -> str:
    """Return the suffix of a constraint's columns and results. The env's total cost has none."""
    return f"_{cost_name}" if cost_name else ""


def list_objective_names(cost_names: Iterable[str]) -> list[tuple[str, str]]:
    """Return the prefix and the suffix of each critic's columns: the reward's, then each cost's."""
    return [("reward", ""), *(("cost", get_suffix(name)) for name in cost_names)]


def add_suffix(columns: Mapping[str, Any], cost_name: str) -> dict[str, Any]:
    return {name + get_suffix(cost_name): value for name, value in columns.items()}


def merge_columns(groups: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join `groups` into one row, in order. A user's component may not reuse a column's name."""
    row: dict[str, Any] = {}
    for group in groups:
        if duplicates := [name for name in group if name in row]:
            raise UserError(f"the metrics already have a column {duplicates[0]}; give that term another name")
        row |= group
    return row
