"""Compiled passes over a transition matrix. Each writes into arrays that the caller allocates.

The matrix has a row for each state-action pair. Those of state s are rows pair_offsets[s] to pair_offsets[s + 1].
"""

from functools import partial

import numpy as np

from cpid.core.jit import inlined, kernel
from cpid.tabular.mdp.csr import CsrRows, vectorized_kernel

_MAX_RESIDUAL_EXTRA_UPDATES = 16
# The branch in `_dot_row` would make numba update every array's reference count per row, which is four times slower.
_kernel_without_refcounts = partial(kernel, _nrt=False)


@vectorized_kernel
def _dot_dense_row(entries: np.ndarray, first: int, vector: np.ndarray) -> float:
    total = 0.0
    for column in range(np.uint64(len(vector))):
        total += entries[first + column] * vector[column]
    return total


@inlined
def _dot_row(rows: CsrRows, row: int, vector: np.ndarray) -> float:
    """Return the dot product of `vector` and one row of a dense or sparse matrix."""
    pointers, columns, entries = rows
    return (
        dot_sparse_row(rows, row, vector)
        if len(columns) or not len(entries)
        else _dot_dense_row(entries, pointers[row], vector)
    )


@inlined
def dot_sparse_row(rows: CsrRows, row: int, vector: np.ndarray, total: float = 0.0) -> float:
    """Return `total` plus the dot product of `vector` and one sparse row."""
    pointers, columns, entries = rows
    index = np.uint64(row)
    for entry in range(pointers[index], pointers[index + np.uint64(1)]):
        total += entries[entry] * vector[columns[entry]]
    return total


@_kernel_without_refcounts
def multiply_vectors(rows: CsrRows, vectors: np.ndarray, products: np.ndarray, first: int, last: int) -> None:
    """Set products[j] = P vectors[j], for rows `first` to `last`."""
    for vector_index in range(len(vectors)):
        vector, product = vectors[vector_index], products[vector_index]
        for row in range(first, last):
            product[row] = _dot_row(rows, row, vector)


def run_sweep(
    rows: CsrRows, rewards: np.ndarray, discount: float, values: np.ndarray, drift: float, first: int, last: int
) -> tuple[float, float, np.ndarray]:
    """Set V = r − drift + γ P V for states `first` to `last` of a Markov chain, in order (Gauss–Seidel).

    Return the sum of the changes, the largest |change| and the range's new values. A partial range updates a copy
    of `values`, so that the result does not depend on thread timing.
    """
    local_values = values if last - first == len(values) else values.copy()
    total, max_abs_change = _sweep_in_place(rows, rewards, discount, local_values, drift, first, last)
    return total, max_abs_change, local_values[first:last]


@_kernel_without_refcounts
def _sweep_in_place(
    rows: CsrRows, rewards: np.ndarray, discount: float, local_values: np.ndarray, drift: float, first: int, last: int
) -> tuple[float, float]:
    total, max_abs_change, max_change_state = 0.0, 0.0, first
    for state in range(np.uint64(first), np.uint64(last)):
        value = rewards[state] - drift + discount * _dot_row(rows, state, local_values)
        change, local_values[state] = value - local_values[state], value
        total += change
        if abs(change) > max_abs_change:
            max_abs_change, max_change_state = abs(change), int(np.int64(state))
    # A state with a high self-transition probability would otherwise limit the convergence rate.
    for _ in range(_MAX_RESIDUAL_EXTRA_UPDATES):
        local_values[max_change_state] = (
            rewards[max_change_state] - drift + discount * _dot_row(rows, max_change_state, local_values)
        )
    return total, max_abs_change


@inlined
def _find_best_pair(
    rows: CsrRows, rewards: np.ndarray, pair_offsets: np.ndarray, discount: float, values: np.ndarray, state: int
) -> tuple[float, float, int]:
    """Return the best and second-best action values of `state`, and the best pair."""
    best_value, second_value, best_pair = -np.inf, -np.inf, pair_offsets[state]
    for pair in range(pair_offsets[state], pair_offsets[state + 1]):
        value = rewards[pair] + discount * _dot_row(rows, pair, values)
        best_pair = pair if value > best_value else best_pair
        best_value, second_value = max(best_value, value), max(second_value, min(best_value, value))
    return best_value, second_value, best_pair


@kernel
def compute_initial_backup(
    rewards: np.ndarray, pair_offsets: np.ndarray, out: np.ndarray, greedy_pairs: np.ndarray
) -> None:
    """Compute the backup of V = 0, which needs no pass over the transitions."""
    for state in range(len(out)):
        best_value, best_pair = -np.inf, pair_offsets[state]
        for pair in range(pair_offsets[state], pair_offsets[state + 1]):
            best_pair = pair if rewards[pair] > best_value else best_pair
            best_value = max(best_value, rewards[pair])
        out[state], greedy_pairs[state] = best_value, best_pair


@_kernel_without_refcounts
def compute_backup(
    rows: CsrRows,
    rewards: np.ndarray,
    pair_offsets: np.ndarray,
    discount: float,
    values: np.ndarray,
    out: np.ndarray,
    greedy_pairs: np.ndarray,
    action_gaps: np.ndarray,
    max_gap_change: float,
    first: int,
    last: int,
) -> tuple[float, float, int]:
    """Set `out` = TV and `greedy_pairs`. Return the minimum and maximum of TV − V, and the number of pairs visited.

    `action_gaps` bounds from below each greedy pair's advantage over the other pairs, and has shrunk by at most
    `max_gap_change` since the last backup. Where it is still positive, the other pairs are skipped.
    """
    low, high, visited_count = np.inf, -np.inf, 0
    for state in range(np.uint64(first), np.uint64(last)):
        action_gaps[state] -= max_gap_change
        if action_gaps[state] > 0:
            value = rewards[greedy_pairs[state]] + discount * _dot_row(rows, greedy_pairs[state], values)
            visited_count += 1
        else:
            value, second_value, greedy_pairs[state] = _find_best_pair(
                rows, rewards, pair_offsets, discount, values, int(np.int64(state))
            )
            action_gaps[state] = value - second_value
            visited_count += int(np.int64(pair_offsets[state + np.uint64(1)] - pair_offsets[state]))
        out[state] = value
        low, high = min(low, value - values[state]), max(high, value - values[state])
    return low, high, visited_count


@kernel
def copy_and_measure_change(values: np.ndarray, previous_values: np.ndarray) -> tuple[float, float]:
    """Copy `values` to `previous_values`. Return the span of their difference, and the largest |value|."""
    low, high, max_abs_value, total = np.inf, -np.inf, 0.0, 0.0
    for state in range(len(values)):
        change, previous_values[state] = values[state] - previous_values[state], values[state]
        low, high, max_abs_value = min(low, change), max(high, change), max(max_abs_value, abs(values[state]))
        total += change
    # min and max ignore NaN, but the sum propagates it.
    return (high - low, max_abs_value) if np.isfinite(total) else (np.inf, np.inf)


@_kernel_without_refcounts
def back_up_in_place(
    rows: CsrRows, rewards: np.ndarray, pair_offsets: np.ndarray, discount: float, values: np.ndarray
) -> None:
    """Back up the states in order and then in reverse, each from the newest values (Gauss–Seidel)."""
    for state in range(len(values)):
        values[state] = _find_best_pair(rows, rewards, pair_offsets, discount, values, state)[0]
    for state in range(len(values) - 1, -1, -1):
        values[state] = _find_best_pair(rows, rewards, pair_offsets, discount, values, state)[0]


@_kernel_without_refcounts
def improve_in_place(
    rows: CsrRows, rewards: np.ndarray, pair_offsets: np.ndarray, values: np.ndarray, pairs: np.ndarray, margin: float
) -> int:
    """Back up in place with discount 1, where that gains more than `margin`. Return how many `pairs` changed."""
    switch_count = 0
    for step in range(2 * len(values)):
        state = min(step, 2 * len(values) - 1 - step)
        best_value, _, best_pair = _find_best_pair(rows, rewards, pair_offsets, 1.0, values, state)
        if best_value > values[state] + margin:
            switch_count += best_pair != pairs[state]
            values[state], pairs[state] = best_value, best_pair
    return switch_count


@vectorized_kernel
def compute_squared_norm(vector: np.ndarray) -> float:
    total = 0.0
    for index in range(len(vector)):
        total += vector[index] * vector[index]
    return total


@kernel
def solve_normal_equations(system: np.ndarray, gains: np.ndarray) -> None:
    """Solve the augmented `system` into `gains` by Gauss–Jordan elimination. A dependent direction gets gain 0."""
    size = len(system)
    for row in range(size):
        gains[row] = system[row, row]
    for pivot in range(size):
        scale = 1 / system[pivot, pivot] if system[pivot, pivot] > 1e-10 * gains[pivot] + 1e-290 else 0.0
        for column in range(size + 1):
            system[pivot, column] *= scale
        for row in range(size):
            factor = system[row, pivot] if row != pivot else 0.0
            for column in range(size + 1):
                system[row, column] -= factor * system[pivot, column]
    for row in range(size):
        gains[row] = system[row, size]
