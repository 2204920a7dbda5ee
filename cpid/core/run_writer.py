"""The interface through which a trainer reads its metrics and writes result tables."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

lazy import pandas as pd

SOLUTION_FILE, POLICY_FILE, ROOTS_FILE = "solution.csv", "policy.csv", "roots.csv"


class RunWriter(Protocol):
    """The outputs of a run, in a run directory or in memory."""

    def read_metrics(self) -> pd.DataFrame:
        """Return the rows logged so far."""

    def write_table(self, name: str, columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
        """Write the CSV file `name` with the header `columns`."""
