"""Stores a replay buffer beside the checkpoint, which would otherwise rewrite all of it every few seconds.

Each file holds the rows that were added between two checkpoints, and is named by the index of its first row. It is
written before the checkpoint that counts its rows, and deleted after the first that needs none of them.
"""

from itertools import pairwise
from pathlib import Path

import numpy as np

from cpid.core.errors import UserError
from cpid.core.files import convert_parse_errors, open_atomic
from cpid.runs.checkpoints import RESTORE_ADVICE
from cpid.runs.protocols import RowBuffer

REPLAY_DIRECTORY = "replay"


class ReplayFiles:
    """The rows of `buffer` in the run at `path`. Constructing it loads those that the restored buffer counts."""

    def __init__(self, path: Path, buffer: RowBuffer) -> None:
        directory = path / REPLAY_DIRECTORY
        self.directory, self.buffer, self.saved_count = directory, buffer, buffer.row_count
        starts = sorted(int(file.stem) for file in directory.glob("*.npz") if file.stem.isdecimal())
        self.starts = [start for start in starts if start < buffer.row_count]
        position = self._first_held_index
        for start, end in pairwise([*self.starts, buffer.row_count]):
            if start <= position < end:
                with convert_parse_errors(file := self._get_path(start), RESTORE_ADVICE), np.load(file) as archive:
                    buffer.restore_rows(start, rows := archive["rows"])
                position = start + len(rows)
        if position != buffer.row_count:
            raise UserError(f"{directory} lacks the replay buffer's rows from {position:,}. {RESTORE_ADVICE}")
        for start in starts[len(self.starts) :]:  # A crash came between this file and its checkpoint.
            self._get_path(start).unlink()

    @property
    def _first_held_index(self) -> int:
        return max(self.buffer.row_count - self.buffer.capacity, 0)

    def _get_path(self, start: int) -> Path:
        return self.directory / f"{start}.npz"

    def save_new_rows(self) -> None:
        if (start := max(self.saved_count, self._first_held_index)) < self.buffer.row_count:
            self.directory.mkdir(exist_ok=True)
            with open_atomic(self._get_path(start)) as file:
                np.savez(file, rows=self.buffer.get_rows(start))
            self.starts.append(start)
            self.saved_count = self.buffer.row_count

    def delete_overwritten_rows(self) -> None:
        while len(self.starts) > 1 and self.starts[1] <= self._first_held_index:
            self._get_path(self.starts.pop(0)).unlink(missing_ok=True)
