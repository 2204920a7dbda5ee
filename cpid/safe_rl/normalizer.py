"""The observation normalizer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cpid.safe_rl.kernels.normalization import compute_moments, normalize_observations

OBSERVATION_CLIP = 10.0


class Normalizer:
    """Raises some `columns` to a `power` of two, then standardizes by the mean and variance of all earlier batches."""

    def __init__(self, size: int, columns: Sequence[int] = (), power: int = 1) -> None:
        self.columns, self.power = np.array(columns if power > 1 else (), int), power
        self._set_moments(0, np.zeros(size), np.ones(size))

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        """Return the (batch, size) `observations` as the networks' float32 inputs."""
        observations = np.ascontiguousarray(observations, float)
        return normalize_observations(observations, self.columns, self.power, self.mean, self.scale, OBSERVATION_CLIP)

    def update(self, observations: np.ndarray) -> None:
        """Merge the moments of the (batch, size) `observations` into the running ones."""
        mean, variance = compute_moments(np.ascontiguousarray(observations, float), self.columns, self.power)
        count = self.count + len(observations)
        weight, shift = len(observations) / count, mean - self.mean
        variance = (1 - weight) * self.variance + weight * variance + weight * (1 - weight) * shift**2
        self._set_moments(count, self.mean + weight * shift, variance)

    def _set_moments(self, count: int, mean: np.ndarray, variance: np.ndarray) -> None:
        self.count, self.mean, self.variance, self.scale = count, mean, variance, 1 / np.sqrt(variance + 1e-8)

    def state_dict(self) -> dict[str, Any]:
        moments = {"count": self.count, "mean": self.mean, "variance": self.variance}
        return moments | {"columns": self.columns, "power": self.power}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_moments(state["count"], state["mean"], state["variance"])
        self.columns, self.power = np.array(state["columns"], int), state["power"]
