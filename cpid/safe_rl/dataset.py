"""Writes evaluation episodes as an `.npz` of transitions under DSRL's keys, in constant memory.

Envs produce transitions by time, and a dataset lists them by episode. So each array is first spooled to a temporary
file in blocks shaped (env, time, ...), from which each episode is then copied in a few contiguous reads.
"""

import math
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from cpid.core.errors import UserError
from cpid.core.files import open_atomic
from cpid.envs.batched import BatchedEnv, Transition
from cpid.envs.custom_vector import CustomVectorEnv
from cpid.safe_rl.columns import get_suffix

_BLOCK_BYTES = 2**25
_FLOAT32_KEYS = ("observations", "next_observations", "actions")
"""Rewards and costs keep their precision, so that their sums equal the evaluation's."""


@dataclass
class _SpooledBatch:
    """Where a batch of episodes is in the temporary files, whose unit is a row: one transition."""

    first_row: int
    env_count: int
    block_length: int
    step_count: int = 0
    episodes: np.ndarray | None = None
    """Each episode's env index, first step and end step."""

    def iterate_row_ranges(self) -> Iterator[tuple[int, int]]:
        """Yield the first row and the row count of each contiguous part of each episode, in order."""
        assert self.episodes is not None
        for env_index, step, end_step in map(np.ndarray.tolist, self.episodes):
            while step < end_step:
                block_start = step - step % self.block_length
                length = min(self.block_length, self.step_count - block_start)
                row_count = min(end_step, block_start + length) - step
                yield self.first_row + block_start * self.env_count + env_index * length + step - block_start, row_count
                step += row_count


class DatasetWriter:
    """Collects batches of episodes: each is a series of `record_step`, and then `finish_batch`."""

    def __init__(self, directory: Path, stack: ExitStack) -> None:
        self.transition_count = 0
        self._directory, self._stack = directory, stack
        self._files: dict[str, IO[bytes]] = {}
        self._layout: dict[str, tuple[np.dtype, tuple[int, ...]]] = {}
        self._cost_names: list[str] = []
        self._buffers: dict[str, np.ndarray] = {}
        self._batches: list[_SpooledBatch] = []

    def record_step(self, arrays: Mapping[str, np.ndarray], cost_names: Sequence[str]) -> None:
        """Record one step of every env. Each of `arrays` has a row for each env."""
        if not self._buffers:
            self._begin_batch(arrays, cost_names)
        batch = self._batches[-1]
        for key, buffer in self._buffers.items():
            buffer[:, batch.step_count % batch.block_length] = arrays[key]
        batch.step_count += 1
        if not batch.step_count % batch.block_length:
            self._write_block(batch.block_length)

    def _begin_batch(self, arrays: Mapping[str, np.ndarray], cost_names: Sequence[str]) -> None:
        layout = {
            key: (
                np.dtype("float32" if key in _FLOAT32_KEYS and array.dtype.kind == "f" else array.dtype),
                array.shape[1:],
            )
            for key, array in arrays.items()
        }
        if not self._batches:
            self._layout, self._cost_names = layout, list(cost_names)
            for key in layout:  # The system's temporary directory may be in memory.
                self._files[key] = self._stack.enter_context(tempfile.TemporaryFile(dir=self._directory))  # noqa: SIM115
        elif (layout, list(cost_names)) != (self._layout, self._cost_names):
            raise UserError("the policies of one dataset must have the same observations, actions and named costs")
        env_count = len(arrays["rewards"])
        block_length = max(_BLOCK_BYTES // (env_count * sum(map(self._get_row_bytes, layout))), 1)
        first_row = sum(batch.env_count * batch.step_count for batch in self._batches)
        self._batches.append(_SpooledBatch(first_row, env_count, block_length))
        self._buffers = {
            key: np.empty((env_count, block_length, *shape), dtype) for key, (dtype, shape) in layout.items()
        }

    def _get_row_bytes(self, key: str) -> int:
        dtype, shape = self._layout[key]
        return dtype.itemsize * math.prod(shape)

    def _write_block(self, length: int) -> None:
        for key, buffer in self._buffers.items():
            self._files[key].write(np.ascontiguousarray(buffer[:, :length]).ravel().data)

    def finish_batch(self, env_indices: np.ndarray, end_steps: np.ndarray, lengths: np.ndarray) -> None:
        """Select the recorded episodes that the dataset holds, in order. Any other recorded step is dropped."""
        batch = self._batches[-1]
        self._write_block(batch.step_count % batch.block_length)
        batch.episodes = np.c_[env_indices, end_steps - lengths, end_steps].astype(np.int64)
        self._buffers, self.transition_count = {}, self.transition_count + int(lengths.sum())

    def write_archive(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for key, (dtype, shape) in self._layout.items():
                header = {"descr": dtype.str, "fortran_order": False, "shape": (self.transition_count, *shape)}
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member, self._files[key] as spool:
                    np.lib.format.write_array_header_1_0(member, header)
                    self._copy_episodes(spool, member, self._get_row_bytes(key))
            if self._cost_names != [""]:
                with archive.open("cost_names.npy", "w") as member:
                    np.save(member, np.array(self._cost_names))

    def _copy_episodes(self, spool: IO[bytes], destination: IO[bytes], row_bytes: int) -> None:
        spool.flush()
        # A buffered reader would read far ahead of each short range.
        with open(spool.fileno(), "rb", buffering=0, closefd=False) as reader:
            for batch in self._batches:
                for first_row, row_count in batch.iterate_row_ranges():
                    reader.seek(first_row * row_bytes)
                    destination.write(reader.read(row_count * row_bytes))


def step_and_record(
    dataset: DatasetWriter, env: BatchedEnv, cost_names: Sequence[str], observations: np.ndarray, actions: np.ndarray
) -> Transition:
    """Step `env` from `observations`, and record the transition under DSRL's keys."""
    masks = {} if env.action_masks is None else {"action_masks": env.action_masks.copy()}
    next_observations, rewards, terminated, truncated, info = transition = env.step(actions)
    if isinstance(env, CustomVectorEnv):
        actions = env.flattener.unflatten_actions(actions).reshape(actions.shape)
    costs = [info[f"cost{get_suffix(name)}"] for name in cost_names]
    arrays = {
        "observations": observations,
        "next_observations": next_observations,
        "actions": actions,
        "rewards": rewards,
        "costs": costs[0] if len(costs) == 1 else np.transpose(costs),
        "terminals": terminated,
        "timeouts": truncated & ~terminated,
    }
    dataset.record_step(arrays | masks, cost_names)
    return transition


@contextmanager
def open_dataset(path: Path | None) -> Iterator[DatasetWriter | None]:
    """Yield a writer whose episodes atomically replace `path` if the block succeeds, or None without a `path`."""
    if path is None:
        yield None
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        yield (writer := DatasetWriter(path.parent, stack))
        with open_atomic(path) as file:
            writer.write_archive(file)
