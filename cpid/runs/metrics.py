"""Reads and writes `metrics.csv` and other CSV tables."""

import csv
import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

lazy import pandas as pd

from cpid.core.errors import UserError
from cpid.core.files import convert_parse_errors, write_bytes
from cpid.core.spreadsheets import escape_formula, unescape_formula
from cpid.runs.checkpoints import RESTORE_ADVICE

_UNMODIFIED_HEADER = re.compile(rb"(iteration|case|steps),[^\r\n]*\n")


def format_csv(rows: Iterable[Iterable[Any]]) -> bytes:
    """Return `rows` as UTF-8 CSV."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def format_table(columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> bytes:
    """Return a CSV table with the header `columns`, with strings escaped against formula injection."""
    return format_csv([columns]) + format_csv(map(escape_formula, row) for row in rows)


def parse_csv(content: bytes) -> pd.DataFrame:
    """Parse CSV `content`, which may be empty. Names of states and actions, such as `NA` or `007`, stay as written."""
    if not content:
        return pd.DataFrame()
    table = pd.read_csv(io.BytesIO(content))
    if label_columns := [column for column in ("state", "action") if column in table]:
        text = pd.read_csv(io.BytesIO(content), usecols=label_columns, dtype=str, keep_default_na=False, na_values="")
        for column in label_columns:
            if not text[column].dropna().str.fullmatch(r"0|-?[1-9]\d*").all():
                table[column] = text[column].map(unescape_formula, na_action="ignore")
    return table


def read_complete_rows(path: Path) -> bytes:
    """Return the contents of `metrics.csv` in cpid's dialect, even if a spreadsheet application has saved it.

    An incomplete last row, from a running or killed job, is omitted.
    """
    content = path.read_bytes() if path.exists() else b""
    if b"\n" not in content:
        return b""
    if _UNMODIFIED_HEADER.match(content) and b"\n," not in content:
        return content[: content.rfind(b"\n") + 1].replace(b"\n\n", b"\n")
    with convert_parse_errors(path):
        lines = content.decode("utf-8-sig").splitlines()
        header_index = [bool(re.match(r'"?(iteration|case|steps)"?[,;\t]', line, re.I)) for line in lines].index(True)
        separator = max(",;\t", key=lines[header_index].count)
        header, *rows = (row for row in csv.reader(lines[header_index:], delimiter=separator) if any(row))
        header = header if header[0].islower() else [name.lower() for name in header]
        return format_csv([header, *([cell.replace(",", ".") for cell in row] for row in rows)])


class MetricsLog:
    """Appends to `metrics.csv` after its first `row_count` rows, which the checkpoint covers. `open` truncates it.

    The file must still have `columns`. With `fixed_columns`, new columns are not added.
    """

    def __init__(self, path: Path, row_count: int, columns: Sequence[str] = (), fixed_columns: bool = False) -> None:
        self.path, self.row_count, self.fixed_columns = path, row_count, fixed_columns
        self._retained_lines = read_complete_rows(path).splitlines(keepends=True)[: row_count + 1] if row_count else []
        self.columns = next(csv.reader([self._retained_lines[0].decode()])) if self._retained_lines else []
        self._file: BinaryIO | None = None
        if row_count and len(self._retained_lines) <= row_count:
            raise UserError(f"{path} has fewer rows than the checkpoint's {row_count}. {RESTORE_ADVICE}")
        if missing_columns := [name for name in columns if name not in self.columns]:
            raise UserError(f"{path} has lost its column {missing_columns[0]}. {RESTORE_ADVICE}")

    def open(self) -> None:
        write_bytes(self.path, b"".join(self._retained_lines))
        self._retained_lines, self._file = [], self.path.open("ab")

    def write(self, rows: Sequence[Mapping[str, Any]]) -> None:
        # A component may have terms to log only after its first update.
        new_columns = [name for name in rows[0] | rows[-1] if name not in self.columns]  # type: ignore[operator]
        if new_columns and not self.fixed_columns:
            self.columns, padding = [*self.columns, *new_columns], b"," * len(new_columns) + b"\n"
            lines = self.path.read_bytes().splitlines()[1:]
            self._retained_lines = [format_csv([self.columns]), *(line + padding for line in lines)]
            self.close()
            self.open()
        assert self._file
        self._file.write(format_csv(map(row.get, self.columns) for row in rows))
        self._file.flush()
        self.row_count += len(rows)

    def sync_file(self) -> None:
        assert self._file
        os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # A failed write has already raised it.
                self._file.close()


def read_last_value(path: Path, column: str) -> float:
    """Return a column's value in the last complete row, or 0, without reading the whole file."""
    try:
        with path.open("rb") as file:
            index = file.readline().strip().split(b",").index(column.encode())
            file.seek(max(file.tell(), file.seek(0, os.SEEK_END) - 16_384))
            return float(file.read().split(b"\n")[-2].split(b",")[index])
    except FileNotFoundError, ValueError, IndexError:
        return 0.0
