"""The recurrence of `lstm.py`, over (time, sequence, ...) arrays that are C-contiguous and float32.

The gates are in the order i, f, o, g, and a state is [h, c].
"""

from functools import partial

import numpy as np
from numba import float32

from cpid.core.jit import inlined, kernel
from cpid.safe_rl.kernels.products import NEITHER, multiply_matrices

_SATURATION = np.float32(9)


@inlined
def _tanh(value: np.float32) -> np.float32:
    """Unlike the C library's, this is vectorized. It doubles the angle of Lambert's continued fraction, within 1e-6."""
    half = float32(0.5) * (_SATURATION if value > _SATURATION else -_SATURATION if value < -_SATURATION else value)
    square = half * half
    numerator = half * (float32(135135) + square * (float32(17325) + square * (float32(378) + square)))
    denominator = float32(135135) + square * (float32(62370) + square * (float32(3150) + square * float32(28)))
    return float32(2) * numerator * denominator / (numerator * numerator + denominator * denominator)


@partial(kernel, fastmath={"contract"})
def run_recurrence(
    projections: np.ndarray, weight: np.ndarray, initial_states: np.ndarray, episode_starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the states after each step, and for the backward pass the gates and the h and c before each step.

    `projections` are W x + b, and `weight` is Uᵀ.
    """
    length, count, gate_count = projections.shape
    size, half = gate_count // 4, float32(0.5)
    if initial_states.shape != (count, 2 * size) or episode_starts.shape != (length, count):
        raise ValueError("the shapes of an LSTM's inputs, states and episode starts do not match")
    states, gates = np.empty((length, count, 2 * size), np.float32), np.empty_like(projections)
    hidden, cells = np.zeros((length, count, size), np.float32), np.zeros((length, count, size), np.float32)
    scales, offsets = np.full(gate_count, half), np.full(gate_count, half)  # σ(x) = (1 + tanh(x / 2)) / 2
    scales[3 * size :], offsets[3 * size :] = 1, 0
    for t in range(length):
        previous = states[t - 1] if t else initial_states
        for row in range(count):
            for unit in range(0 if episode_starts[t, row] else size):
                hidden[t, row, unit], cells[t, row, unit] = previous[row, unit], previous[row, size + unit]
        products = multiply_matrices(hidden[t], weight, NEITHER, weight[:0], weight[:0], -np.inf)
        for row in range(count):
            values, inputs, recurrent = gates[t, row], projections[t, row], products[row]
            for gate in range(gate_count):
                values[gate] = offsets[gate] + scales[gate] * _tanh(scales[gate] * (inputs[gate] + recurrent[gate]))
            forget, output, candidate = values[size:], values[2 * size :], values[3 * size :]
            old_cell, new_hidden, new_cell = cells[t, row], states[t, row], states[t, row, size:]
            for unit in range(size):
                new_cell[unit] = forget[unit] * old_cell[unit] + values[unit] * candidate[unit]
            for unit in range(size):
                new_hidden[unit] = output[unit] * _tanh(new_cell[unit])
    return states, gates, hidden, cells


@partial(kernel, fastmath={"contract"})
def backpropagate_recurrence(
    hidden_gradients: np.ndarray, weight: np.ndarray, gates: np.ndarray, cells: np.ndarray, episode_starts: np.ndarray
) -> np.ndarray:
    """Return the gradient of the projections, from that of each step's h. `weight` is U."""
    length, count, size = cells.shape
    one, gradients = float32(1), np.empty_like(gates)
    next_hidden, next_cells = np.zeros((count, size), np.float32), np.zeros((count, size), np.float32)
    hidden = np.empty(size, np.float32)
    for t in range(length - 1, -1, -1):
        for row in range(count):
            values, result, old_cell, cell = gates[t, row], gradients[t, row], cells[t, row], next_cells[row]
            forget, output, candidate = values[size:], values[2 * size :], values[3 * size :]
            forget_result, output_result, candidate_result = result[size:], result[2 * size :], result[3 * size :]
            for unit in range(size):
                hidden[unit] = hidden_gradients[t, row, unit] + next_hidden[row, unit]
            for unit in range(size):
                squashed = _tanh(forget[unit] * old_cell[unit] + values[unit] * candidate[unit])
                cell[unit] += hidden[unit] * output[unit] * (one - squashed * squashed)
                output_result[unit] = hidden[unit] * squashed * output[unit] * (one - output[unit])
            for unit in range(size):
                result[unit] = cell[unit] * candidate[unit] * values[unit] * (one - values[unit])
            for unit in range(size):
                candidate_result[unit] = cell[unit] * values[unit] * (one - candidate[unit] * candidate[unit])
            for unit in range(size):
                cell[unit] *= forget[unit]
                forget_result[unit] = cell[unit] * old_cell[unit] * (one - forget[unit])
        next_hidden = multiply_matrices(gradients[t], weight, NEITHER, weight[:0], weight[:0], -np.inf)
        for row in range(count):
            if episode_starts[t, row]:
                next_hidden[row], next_cells[row] = 0, 0
    return gradients
