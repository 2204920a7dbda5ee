"""Escapes CSV cells so that a spreadsheet application does not evaluate user-supplied strings as formulas."""

import re
from typing import Any

# The pattern includes leading apostrophes, so that a string that starts with one survives a round trip.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NEGATIVE_NUMBER = re.compile(r"-(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def escape_formula(cell: Any) -> Any:
    """Return `cell`, prefixed with an apostrophe if it is a string that a spreadsheet would evaluate."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def unescape_formula(cell: str) -> str:
    """Return `cell` without the apostrophe that `escape_formula` added."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
