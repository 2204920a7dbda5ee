"""Estimates the current policy's episode return and cost from the latest steps, in episodes finished or not.

Finished episodes describe a policy several iterations old, and a delayed measurement makes a controller oscillate.
So this is a product-limit (Kaplan-Meier) estimate. With c(t) the mean cost at step t of an episode, and h(t) the
fraction of the episodes at step t that end there,

    J = Σ_t S(t) c(t),        S(t) = Π_{u<t} (1 − h(u)).

It pools the smallest window of the latest batches that

- covers every episode step, except for a small fraction of episodes that are still running past the last one; and
- holds 50 steps for each step of standard deviation in the episodes' length. Where lengths vary, the estimate is a
  ratio with a bias of order 1 / episodes, and this keeps that near 2% of the standard deviation of an episode's cost.

With a fixed length and staggered episodes that is the last batch alone, and J is its mean cost times the length.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from cpid.safe_rl.rollout import Rollout

_STEPS_PER_LENGTH_STD = 50
_LENGTH_HISTORY_SIZE = 256
_MIN_STORED_BATCHES = 16
# A row is one episode step in one batch. After these columns come each objective's sum, then its sum at episode ends.
_BATCH, _EPISODE_STEP, _SAMPLE_COUNT, _DONE_COUNT, _SUMS = range(5)


class EpisodeEstimate(NamedTuple):
    totals: np.ndarray
    """The return, then each episode cost."""
    length: float
    """In actions, each of which lasts `action_repeat` env steps."""


class EpisodeCostEstimator:
    """Estimates the episode sums of `objective_count` objectives: the reward and each cost."""

    def __init__(self, objective_count: int) -> None:
        self.objective_count = objective_count
        self.is_first_estimate = False
        """The last `update` gave the first estimate under its action repeat."""
        self._clear_history(action_repeat=1)

    def _clear_history(self, action_repeat: int) -> None:
        self.action_repeat, self.has_estimate = action_repeat, False
        self.rows, self.lengths = np.zeros((0, _SUMS + 2 * self.objective_count)), np.zeros(0)

    def update(self, rollout: Rollout) -> EpisodeEstimate | None:
        """Add `rollout` and return the estimate, or None until the episodes' length is known."""
        if rollout.action_repeat != self.action_repeat:
            self._clear_history(rollout.action_repeat)
        valid, self.is_first_estimate = rollout.valid_indices, not self.has_estimate
        if len(episode_steps := rollout.episode_steps.ravel()[valid] // self.action_repeat):
            values = rollout.rewards_and_costs.reshape(-1, self.objective_count)[valid]
            self._add_batch(episode_steps, values, rollout.done.ravel()[valid])
        if not len(self.lengths):
            return None
        newest, window = self.rows[-1, _BATCH], 1
        batch_count, required_steps = newest - self.rows[0, _BATCH] + 1, _STEPS_PER_LENGTH_STD * self.lengths.std()
        while True:
            rows = self._get_rows_after(newest - window)
            if window >= batch_count or rows[:, _SAMPLE_COUNT].sum() >= required_steps:
                estimate, censored_fraction = self._pool_rows(rows)
                # In a small sample, the one or two longest episodes are often still running.
                is_complete = censored_fraction <= np.clip(2 / max(rows[:, _DONE_COUNT].sum(), 1), 0.005, 0.05)
                if is_complete or window >= batch_count:
                    break
            window = math.ceil(1.2 * window)
        if is_complete:
            self.rows, self.has_estimate = self._get_rows_after(newest - max(4 * window, _MIN_STORED_BATCHES)), True
        # Once there is an estimate, episodes longer than any before invalidate it only if they are the majority.
        return estimate if self.has_estimate and censored_fraction <= 0.5 else None

    @property
    def has_similar_lengths(self) -> bool:
        """Otherwise the envs' episodes desynchronize by themselves."""
        return bool(self.lengths.std() < 0.2 * self.lengths.mean())

    def _add_batch(self, episode_steps: np.ndarray, values: np.ndarray, done: np.ndarray) -> None:
        counts = np.bincount(episode_steps)
        visited = counts.nonzero()[0]
        sums = [np.bincount(episode_steps, column)[visited] for column in (done, *values.T, *(values.T * done))]
        batch_indices = np.full(len(visited), self.rows[-1, _BATCH] + 1 if len(self.rows) else 0)
        self.rows = np.r_[self.rows, np.column_stack([batch_indices, visited, counts[visited], *sums])]
        # Samples are in order of time, so these are the latest.
        self.lengths = np.r_[self.lengths, episode_steps[done] + 1][-_LENGTH_HISTORY_SIZE:]

    def _get_rows_after(self, batch_index: float) -> np.ndarray:
        return self.rows[np.searchsorted(self.rows[:, _BATCH], batch_index, side="right") :]

    def _pool_rows(self, rows: np.ndarray) -> tuple[EpisodeEstimate, float]:
        """Return the estimate, and the fraction of episodes that reach a step which `rows` lack."""
        steps = rows[:, _EPISODE_STEP].astype(int)
        counts, done_counts, *sums = (np.bincount(steps, column, steps.max() + 2) for column in rows.T[_SAMPLE_COUNT:])
        horizon, sums_by_step = counts.argmin(), np.column_stack(sums)
        survival = np.cumprod(np.r_[1.0, 1 - done_counts[:horizon] / counts[:horizon]])
        totals = survival[:-1] @ (sums_by_step[:horizon, : self.objective_count] / counts[:horizon, None])
        # That fraction is assumed to end on its next step, since some costs occur only on the last one.
        last_step = sums_by_step[:, self.objective_count :].sum(axis=0) / max(float(done_counts.sum()), 1)
        return EpisodeEstimate(totals + survival[-1] * last_step, float(survival.sum())), survival[-1]

    def state_dict(self) -> dict[str, Any]:
        flags = {"has_estimate": self.has_estimate, "action_repeat": self.action_repeat}
        return {"rows": self.rows, "lengths": self.lengths, **flags}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows, self.lengths = state["rows"], state["lengths"]
        self.has_estimate, self.action_repeat = state["has_estimate"], state["action_repeat"]
