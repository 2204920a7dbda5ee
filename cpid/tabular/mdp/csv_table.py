"""Parses CSV files as spreadsheets save them, with any common delimiter or decimal mark, titles and empty rows."""

import csv
import io
import itertools
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import chardet
import numpy as np
import pandas as pd

from cpid.core.errors import UserError

# The encodings that Excel writes. A table of numbers has too little text to choose among all code pages.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
_DELIMITERS = ",;\t|"
_MAX_HEADER_LINE = 100
# Matches a number such as 1.234, whose mark may be a thousands separator or a decimal mark.
_AMBIGUOUS_NUMBER = r"[+-]?[1-9]\d{{0,2}}\{}\d{{3}}"


class CsvTable:
    """The `required` and `optional` columns of the CSV file at `path`. Only `nullable` columns may have blank cells.

    `cells` holds each column as text, and `line_numbers` each row's line in the file.
    """

    def __init__(
        self, path: Path, required: Sequence[str], optional: Sequence[str] = (), nullable: Sequence[str] = ()
    ) -> None:
        content = path.read_bytes()
        detected = chardet.detect(content, max_bytes=sys.maxsize, include_encodings=_ENCODINGS)
        try:
            text = io.TextIOWrapper(io.BytesIO(content), detected["encoding"] or "utf-8").read()
        except UnicodeError:
            raise UserError('this is not text in UTF-8, UTF-16 or Windows-1252; save it as "CSV UTF-8"') from None
        header_index, self.delimiter, header = _find_header(text, required)
        column_names = [name for name in (*required, *optional) if name in header]
        if duplicates := [name for name in column_names if header.count(name) > 1]:
            raise UserError(f"there are two columns named {duplicates[0]}")
        try:
            # The extra column detects rows with more fields than the header. The title is replaced with empty lines,
            # since it may hold unbalanced quotes and the parser's errors must have the file's line numbers.
            table = pd.read_csv(
                io.StringIO("\n" * header_index + text.split("\n", header_index)[-1]),
                skiprows=header_index,
                sep=self.delimiter,
                names=range(len(header) + 1),
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )[1:]
        except pd.errors.ParserError as error:
            raise UserError(f"cannot split the rows into columns: {str(error).strip()}") from None
        cells = {name: _normalize_column(table[header.index(name)]) for name in column_names}
        is_nonempty = np.any([column != "" for column in cells.values()], axis=0)
        line_numbers = np.arange(len(table)) + header_index + 2
        if (has_extra_field := _normalize_column(table[len(header)]) != "").any():
            raise UserError(f"line {line_numbers[np.argmax(has_extra_field)]} has more fields than the header")
        self.cells = {name: column[is_nonempty] for name, column in cells.items()}
        self.line_numbers = line_numbers[is_nonempty]
        for name, column in self.cells.items():
            if name not in nullable and (column == "").any():
                raise UserError(f"line {self.line_numbers[np.argmax(column == '')]} has no {name}")

    def parse_numbers(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the columns `names` as floats. They must share one decimal mark. 70% and 1/3 are accepted."""
        columns = {name: self.cells[name].remove_unused_categories() for name in names}
        texts = {name: column.categories.tolist() for name, column in columns.items()}
        # A mark is the decimal mark if it occurs where it cannot be a thousands separator.
        decimal_marks = [
            decimal_mark
            for decimal_mark in ".,"
            if any(
                text.count(decimal_mark) == 1
                and re.search(rf"\{decimal_mark}[^.,]*$", text)
                and not re.fullmatch(_AMBIGUOUS_NUMBER.format(decimal_mark), text)
                for text in itertools.chain(*texts.values())
                if decimal_mark in text
            )
        ]
        if not decimal_marks and self.delimiter == ",":
            decimal_marks = ["."]
        decimal_mark = decimal_marks[0] if len(decimal_marks) == 1 else None
        values = {}
        for name, column in columns.items():
            parsed = _parse_column(texts[name], decimal_mark)[column.codes]
            if np.isnan(parsed).any():
                row = np.argmax(np.isnan(parsed))
                raise UserError(
                    f"line {self.line_numbers[row]} has {name} {column[row]}, which is not a number or is ambiguous; "
                    "write plain numbers such as 1234.5"
                )
            values[name] = parsed
        return values


def _find_header(text: str, required: Sequence[str]) -> tuple[int, str, list[str]]:
    """Return the index, delimiter and column names of the first line that has all the `required` columns."""
    best_match: list[str] = []
    for line_index, line in enumerate(itertools.islice(io.StringIO(text), _MAX_HEADER_LINE)):
        for delimiter in _DELIMITERS:
            fields = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            header = [
                re.sub(r"[\s_-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", field.strip("# \t\n\xa0"))).lower()
                for field in fields
            ]
            matched_names = [name for name in required if name in header]
            if len(matched_names) == len(required):
                return line_index, delimiter, header
            best_match = max(best_match, matched_names, key=len)
    missing = [name for name in required if name not in best_match]
    raise UserError(f"missing column {', '.join(missing)}; the header needs {','.join(required)}")


def _normalize_column(column: pd.Series) -> pd.Categorical:
    codes, unique_values = pd.factorize(column.fillna(""))
    normalized_codes, normalized = pd.factorize(unique_values.astype(object).str.strip().str.normalize("NFC"))
    return pd.Categorical.from_codes(normalized_codes[codes], normalized)


def _parse_column(texts: list[str], decimal_mark: str | None) -> np.ndarray:
    if decimal_mark == ".":
        with suppress(ValueError):  # Plain numbers are the common case, and parse faster as an array.
            return np.array(texts, dtype=float)
    return np.array([_parse_number(text, decimal_mark) for text in texts], dtype=float)


def _parse_number(text: str, decimal_mark: str | None) -> float:
    """Return NaN if `text` is not a number, or is ambiguous because `decimal_mark` is None."""
    text = re.sub(r"^\((.*)\)$", r"-\1", text.replace("−", "-"))  # Accounting notation for a negative number.
    if decimal_mark is None:
        if re.fullmatch(_AMBIGUOUS_NUMBER.format("."), text) or re.fullmatch(_AMBIGUOUS_NUMBER.format(","), text):
            return np.nan
        decimal_mark = "," if "," in text else "."
    group_separator = "," if decimal_mark == "." else "."
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([\s'\{group_separator}]\d{{3}})+(\{decimal_mark}\d+)?", text):
        text = re.sub(rf"[\s'\{group_separator}]", "", text)
    elif group_separator in text:
        return np.nan
    text = text.replace(decimal_mark, ".")
    try:
        if text.endswith("%"):
            return float(Fraction(text[:-1].strip()) / 100)
        return float(Fraction(text)) if "/" in text else float(text)
    except ValueError, ZeroDivisionError:
        return np.nan
