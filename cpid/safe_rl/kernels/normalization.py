"""The arithmetic of the observation normalizer. `columns` are first raised to `power`, which is a power of two."""

import numpy as np

from cpid.core.jit import helper, kernel


@helper
def _apply_power(observations: np.ndarray, columns: np.ndarray, power: int) -> np.ndarray:
    if not len(columns):
        return observations
    is_raised, result = np.zeros(observations.shape[1], np.int64), np.empty_like(observations)
    for column in columns:
        if not 0 <= column < len(is_raised):  # A checkpoint supplies them, and numba checks no bounds.
            raise ValueError("the normalizer's columns are outside the observation")
        is_raised[column] = 1
    for row in range(len(result)):
        for column in range(len(is_raised)):
            result[row, column] = observations[row, column]
        exponent = power
        while exponent > 1:
            exponent >>= 1
            for column in range(len(is_raised)):
                value = result[row, column]
                result[row, column] = value * value if is_raised[column] else value
    return result


@kernel
def normalize_observations(
    observations: np.ndarray, columns: np.ndarray, power: int, mean: np.ndarray, scale: np.ndarray, bound: float
) -> np.ndarray:
    """Return (`observations` − `mean`) × `scale` in float32, clipped to ±`bound`."""
    if not observations.shape[1] == len(mean) == len(scale):
        raise ValueError("the observation's size does not match the normalizer's")
    values, inputs = _apply_power(observations, columns, power), np.empty(observations.shape, np.float32)
    for row in range(len(inputs)):
        for column in range(len(mean)):
            value = (values[row, column] - mean[column]) * scale[column]
            inputs[row, column] = bound if value > bound else -bound if value < -bound else value
    return inputs


@kernel
def compute_moments(observations: np.ndarray, columns: np.ndarray, power: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and variance."""
    values, (row_count, size) = _apply_power(observations, columns, power), observations.shape
    mean, variance = np.zeros(size), np.zeros(size)
    for row in range(row_count):
        for column in range(size):
            mean[column] += values[row, column]
    for column in range(size):
        mean[column] /= row_count
    for row in range(row_count):
        for column in range(size):
            variance[column] += (values[row, column] - mean[column]) ** 2 / row_count
    return mean, variance
