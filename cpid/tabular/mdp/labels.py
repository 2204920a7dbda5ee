"""State and action labels, which are strings and keep their spelling."""

import re
from collections.abc import Sequence

import numpy as np

from cpid.core.errors import UserError

# Matches 3 and 3.0, as a float column is exported, but not 3,000 or 3.000, which may be three thousand.
_INTEGER = re.compile(r"(-?\d+)(?:[.,](?!000$)0+)?")


def sort_labels(names: list[str]) -> list[str]:
    """Return the distinct `names` in numeric order if all are integers, and otherwise unchanged."""
    by_casefold: dict[str, str] = {}
    for name in names:
        if (duplicate := by_casefold.setdefault(name.casefold(), name)) != name:
            raise UserError(f"{duplicate} and {name} differ only in letter case; spell them alike or rename one")
    return (
        sorted(names, key=lambda name: int(_strip_zero_decimals(name)))
        if all(map(_INTEGER.fullmatch, names))
        else names
    )


def find_label_indices(labels: Sequence[object], names: Sequence[object]) -> np.ndarray:
    """Return the index of each of `labels` in `names`, or −1. Without an exact match, 3.0 matches 3."""
    exact_indices = {str(name): index for index, name in enumerate(names)}
    indices = np.array([exact_indices.get(str(label), -1) for label in labels], dtype=np.int64)
    if (indices < 0).any():
        stripped_indices = {_strip_zero_decimals(name): index for name, index in exact_indices.items()}
        indices[indices < 0] = [
            stripped_indices.get(_strip_zero_decimals(str(labels[index])), -1)
            for index in np.flatnonzero(indices < 0).tolist()
        ]
    return indices


def _strip_zero_decimals(label: str) -> str:
    return match[1] if (match := _INTEGER.fullmatch(label)) else label
