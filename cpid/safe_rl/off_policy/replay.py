"""The replay buffer. It holds n-step transitions with raw observations, since the normalizer keeps changing."""

from typing import Any, NamedTuple

import numpy as np

from cpid.core.resources import require_memory
from cpid.safe_rl.arrays import Array
from cpid.safe_rl.normalizer import Normalizer
from cpid.safe_rl.rollout import Rollout


class Transitions(NamedTuple):
    """Each field has a row for each transition, which spans m ≤ n actions."""

    inputs: Array
    actions: Array
    """As floats, with an axis for their dimensions even if they are Discrete."""
    sums: Array
    """Σ_{i<m} γ^i of the reward and of each cost."""
    discounts: Array
    """A column of γ^m, or of 0 after a terminal step."""
    next_inputs: Array


class ReplayBuffer:
    """A ring of float32 rows, each of which is a state, and the transition that starts there.

    A transition names the row of its next state by an offset, so an observation is stored once. The last state of an
    episode or of a rollout has a row with an offset of 0, which is never sampled. Transitions end there at the latest.
    """

    def __init__(
        self, capacity: int, input_size: int, action_size: int, objective_count: int, discount: float, n_step: int
    ) -> None:
        self.capacity, self.discount, self.n_step = capacity, discount, n_step
        self._input_size, self._action_end = input_size, input_size + action_size
        width = self._action_end + objective_count + 2  # The last columns are the discount and the offset.
        require_memory(4 * capacity * width, f"algo.buffer_size={capacity}")
        self.rows = np.zeros((capacity, width), np.float32)
        self.row_count = 0
        """Of all rows that have been added, including those that were overwritten."""
        self.origin: np.ndarray | None = None
        """Observations are stored relative to the first, or float32 would round away the changes of a large one."""

    def create_rows(self, rollout: Rollout) -> np.ndarray:
        """Return the rows of `rollout`, with each env's in order of time."""
        boundary, (step_count, num_envs) = rollout.episode_boundary, rollout.done.shape
        if self.origin is None:
            self.origin = rollout.observations[0, 0].copy()
        # Each step has a row, and a second one for its next state if no step starts from that.
        is_last = boundary.copy()
        is_last[-1] = True
        rows = np.zeros((step_count, num_envs, 2, self.rows.shape[1]), np.float32)
        states = np.dstack([rollout.observations - self.origin, rollout.inputs[..., len(self.origin) :]])
        final_states = np.hstack(
            [rollout.final_observations - self.origin, rollout.final_inputs[:, len(self.origin) :]]
        )
        rows[:, :, 0, : self._input_size], rows[-1, :, 1, : self._input_size] = states[:-1], states[-1]
        rows[boundary, 1, : self._input_size] = final_states
        actions = rollout.actions.reshape(step_count, num_envs, -1)
        rows[:, :, 0, self._input_size :] = np.dstack([actions, *self._sum_steps(rollout, is_last)])
        is_kept = np.dstack([rollout.is_valid, is_last & rollout.is_valid])
        return rows.swapaxes(0, 1)[is_kept.swapaxes(0, 1)]

    def _sum_steps(self, rollout: Rollout, is_last: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the n-step sums, the discounts of the next values, and the numbers of actions."""
        discount, values = self.discount**rollout.action_repeat, rollout.rewards_and_costs
        step_discounts = discount * ~rollout.get_terminal_mask(self.discount)
        sums, discounts, counts = values, step_discounts, np.ones(is_last.shape)
        for _ in range(min(self.n_step, len(values)) - 1):
            sums = np.where(is_last[..., None], values, values + discount * np.roll(sums, -1, axis=0))
            discounts = np.where(is_last, step_discounts, discount * np.roll(discounts, -1, axis=0))
            counts = np.where(is_last, 1, 1 + np.roll(counts, -1, axis=0))
        return sums, discounts, counts

    def add_rows(self, rows: np.ndarray) -> None:
        self.row_count += len(rows)
        self.restore_rows(self.row_count - len(rows), rows)

    def restore_rows(self, start: int, rows: np.ndarray) -> None:
        """Write `rows` from the index `start`, unless the ring has since overwritten them."""
        indices = np.arange(start, start + len(rows))
        is_held = indices >= self.row_count - self.capacity
        self.rows[indices[is_held] % self.capacity] = rows[is_held]

    def get_rows(self, start: int) -> np.ndarray:
        """Return the rows from the index `start`, which the ring must still hold."""
        return self.rows.take(np.arange(start, self.row_count), 0, mode="wrap")

    def sample_transitions(self, count: int, rng: np.random.Generator, normalizer: Normalizer) -> Transitions:
        """Return transitions that are drawn uniformly, with replacement."""
        size, indices = min(self.row_count, self.capacity), np.zeros(0, np.int64)
        while len(indices) < count:
            candidates = rng.integers(size, size=count + count // 8)
            indices = np.concatenate([indices, candidates[self.rows[candidates, -1] > 0]])
        return self.read_transitions(self.rows, indices[:count], normalizer)

    def read_transitions(self, rows: np.ndarray, indices: np.ndarray, normalizer: Normalizer) -> Transitions:
        """Return the transitions that start at `indices` of `rows`."""
        first = rows.take(indices, 0)
        last = rows.take(indices + first[:, -1].astype(np.int64), 0, mode="wrap")
        actions, sums = first[:, self._input_size : self._action_end], first[:, self._action_end : -2]
        inputs, next_inputs = self._compute_inputs(first, normalizer), self._compute_inputs(last, normalizer)
        return Transitions(inputs, actions, sums, first[:, -2:-1], next_inputs)

    def _compute_inputs(self, rows: np.ndarray, normalizer: Normalizer) -> np.ndarray:
        size = len(normalizer.mean)
        inputs = normalizer(rows[:, :size] + self.origin)
        return np.hstack([inputs, rows[:, size : self._input_size]]) if size < self._input_size else inputs

    def state_dict(self) -> dict[str, Any]:
        """The rows are not part of it."""
        return {"row_count": self.row_count, "origin": self.origin}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.row_count, self.origin = state["row_count"], state["origin"]
