"""PID value iteration (Farahmand and Ghavamzadeh 2021), exactly as published.

X has an entry for each state-action pair: it is Q in control, and V in evaluation, where each state has one
pair. With the Bellman residual B(X) = TX − X, and X_0 = X_{−1} = z_0 = 0:

    z_{k+1} = β z_k + α B(X_k)
    X_{k+1} = X_k + kp B(X_k) + ki z_{k+1} + kd (X_k − X_{k−1})

Gains (1, 0, 0) are value iteration. Gain adaptation descends on the squared residual. From the third update on,
with D_j the direction that gain j has just multiplied and P taken under the greedy policy:

    k_j ← k_j − η clip(⟨B(X_k), γ P D_j − D_j⟩ / (‖D_p‖² + ε), −1, 1)

As in the authors' code, ‖D_p‖² sums over the greedy pairs only.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cpid.core.jit import kernel
from cpid.tabular.mdp.csr import CsrRows
from cpid.tabular.mdp.model import Mdp
from cpid.tabular.planning import kernels
from cpid.tabular.planning.gain_rules import DEFAULT_ALPHA, DEFAULT_BETA, DEFAULT_EPSILON, VI_GAINS
from cpid.tabular.planning.termination import (
    AT_PRECISION_LIMIT,
    COLUMNS,
    CONVERGED,
    DIVERGED,
    NO_TOLERANCE,
    RUNNING,
    Tolerance,
)
from cpid.tabular.thread_pool import KernelThreadPool

DIVERGENCE_FACTOR = 1e8
"""A run has diverged once its residual exceeds this multiple of the largest |reward|."""
_FIRST_ADAPTATION_ITERATION = 3
_ENTRIES_PER_CALL, _MAX_UPDATES_PER_CALL = 2_000_000, 2000


class PidViParameters(NamedTuple):
    rewards: np.ndarray
    pair_offsets: np.ndarray
    exact_values: np.ndarray  # Empty if the error is not logged.
    exact_error_bound: float
    discount: float
    alpha: float
    beta: float
    eta: float
    epsilon: float
    absolute_tolerance: float
    relative_tolerance: float
    max_abs_reward: float
    relative_rounding_error: float


class PidViState(NamedTuple):
    x: np.ndarray
    previous: np.ndarray
    residual: np.ndarray
    directions: np.ndarray  # The P, I and D directions of the last update; the second is z.
    gains: np.ndarray
    greedy_pairs: np.ndarray
    state_vectors: np.ndarray  # V, and under adaptation each direction at the greedy pairs.
    expectations: np.ndarray  # P times each row of `state_vectors`.


_STATE_KEYS = ("x", "previous", "residual", "directions", "gains", "greedy_pairs", "state_vectors", "expectations")
"""The checkpoint key of each field of `PidViState`."""


@kernel
def _apply_update(parameters: PidViParameters, state: PidViState) -> None:
    x, previous, residual = state.x, state.previous, state.residual
    proportional, z, derivative = state.directions[0], state.directions[1], state.directions[2]
    kp, ki, kd = state.gains[0], state.gains[1], state.gains[2]
    for pair in range(len(x)):
        proportional[pair] = residual[pair]
        z[pair] = parameters.beta * z[pair] + parameters.alpha * residual[pair]
        derivative[pair] = x[pair] - previous[pair]
        previous[pair] = x[pair]
        x[pair] += kp * proportional[pair] + ki * z[pair] + kd * derivative[pair]
    _update_greedy_policy(parameters, state)


@kernel
def _update_greedy_policy(parameters: PidViParameters, state: PidViState) -> None:
    x, pair_offsets, state_vectors = state.x, parameters.pair_offsets, state.state_vectors
    for index in range(len(state.greedy_pairs)):
        best_pair = pair_offsets[index]
        for pair in range(pair_offsets[index] + 1, pair_offsets[index + 1]):
            if x[pair] > x[best_pair]:
                best_pair = pair
        state.greedy_pairs[index], state_vectors[0, index] = best_pair, x[best_pair]
        for gain_index in range(len(state_vectors) - 1):
            state_vectors[1 + gain_index, index] = state.directions[gain_index, best_pair]


@kernel
def _adapt_gains(parameters: PidViParameters, state: PidViState) -> None:
    normalizer = parameters.epsilon
    for value in state.state_vectors[1]:
        normalizer += value * value
    for gain_index in range(3):
        direction, expectations, gradient = state.directions[gain_index], state.expectations[1 + gain_index], 0.0
        for pair in range(len(direction)):
            gradient += state.residual[pair] * (parameters.discount * expectations[pair] - direction[pair])
        state.gains[gain_index] -= parameters.eta * min(max(gradient / normalizer, -1.0), 1.0)


@kernel
def _compute_residual(parameters: PidViParameters, state: PidViState) -> None:
    x, residual, expectations = state.x, state.residual, state.expectations[0]
    for pair in range(len(x)):
        residual[pair] = parameters.rewards[pair] + parameters.discount * expectations[pair] - x[pair]


@kernel
def _compute_metrics(parameters: PidViParameters, state: PidViState, iteration: int, row: np.ndarray) -> int:
    """Adapt the gains, fill every column of `row` except backups, and return the status."""
    residual_norm = max_abs_value = 0.0
    for residual in state.residual:
        residual_norm = max(residual_norm, abs(residual))
    for value in state.state_vectors[0]:
        max_abs_value = max(max_abs_value, abs(value))
    if parameters.eta > 0 and iteration >= _FIRST_ADAPTATION_ITERATION:
        _adapt_gains(parameters, state)

    error = 0.0 if len(parameters.exact_values) else math.nan
    for index in range(len(parameters.exact_values)):
        error = max(error, abs(state.state_vectors[0, index] - parameters.exact_values[index]))
    rounding_error = parameters.relative_rounding_error * (max_abs_value + residual_norm)
    if parameters.discount < 1:
        min_bound = rounding_error / (1 - parameters.discount)
        bound = min_bound + residual_norm / (1 - parameters.discount)
    else:  # With discount 1 the residual does not bound the error.
        min_bound, bound = parameters.exact_error_bound, parameters.exact_error_bound + error + residual_norm
    row[1], row[2], row[6] = residual_norm, error, bound
    row[3], row[4], row[5] = state.gains[0], state.gains[1], state.gains[2]

    if not residual_norm <= DIVERGENCE_FACTOR * parameters.max_abs_reward:
        return DIVERGED
    if parameters.absolute_tolerance == 0:
        return RUNNING
    threshold = min(parameters.absolute_tolerance, parameters.relative_tolerance * max_abs_value)
    if bound <= threshold:
        return CONVERGED
    is_at_limit = residual_norm == 0 or (residual_norm <= rounding_error and min_bound > threshold)
    return AT_PRECISION_LIMIT if is_at_limit else RUNNING


@kernel
def _run_iterations(
    rows: CsrRows, parameters: PidViParameters, state: PidViState, completed_iterations: int, log: np.ndarray
) -> tuple[int, int]:
    """Update once per row of `log`, or until termination. Return the number of updates and the status."""
    status = update_count = 0
    while update_count < len(log) and status == RUNNING:
        _apply_update(parameters, state)
        kernels.multiply_vectors(rows, state.state_vectors, state.expectations, 0, len(state.x))
        _compute_residual(parameters, state)
        status = _compute_metrics(parameters, state, completed_iterations + update_count + 1, log[update_count])
        update_count += 1
    return update_count, status


class PidVi:
    """PID value iteration on `mdp` with `gains` (kp, ki, kd). `eta` > 0 enables gain adaptation.

    The (S,) `exact_values` give the error column. Discount 1 requires them, and their `exact_error_bound`.
    """

    last_row: np.ndarray

    def __init__(
        self,
        mdp: Mdp,
        discount: float,
        gains: Sequence[float] = VI_GAINS,
        *,
        alpha: float = DEFAULT_ALPHA,
        beta: float = DEFAULT_BETA,
        eta: float = 0.0,
        epsilon: float = DEFAULT_EPSILON,
        tolerance: Tolerance = NO_TOLERANCE,
        exact_values: np.ndarray | None = None,
        exact_error_bound: float = 0.0,
        threads: int = 1,
    ) -> None:
        self.mdp, self.thread_pool = mdp, KernelThreadPool(threads, mdp.transitions.size)
        constants = [exact_error_bound, discount, alpha, beta, eta, epsilon, *tolerance]
        constants += [mdp.max_abs_reward, mdp.relative_rounding_error]
        self.parameters = PidViParameters(
            mdp.rewards, mdp.pair_offsets, np.empty(0) if exact_values is None else exact_values, *map(float, constants)
        )
        pair_count, self.backups_per_update = len(mdp.rewards), 4 if eta else 1
        self.state = PidViState(
            x=np.zeros(pair_count),
            previous=np.zeros(pair_count),
            residual=mdp.rewards.copy(),
            directions=np.zeros((3, pair_count)),
            gains=np.array(gains, dtype=float),
            greedy_pairs=mdp.pair_offsets[:-1].copy(),
            state_vectors=np.zeros((self.backups_per_update, mdp.state_count)),
            expectations=np.zeros((self.backups_per_update, pair_count)),
        )
        self.iteration = self.backups = 0
        self.update_metrics()

    @property
    def values(self) -> np.ndarray:
        return self.state.state_vectors[0]

    @property
    def greedy_pairs(self) -> np.ndarray:
        return self.state.greedy_pairs

    def run_iterations(self, iterations: int) -> np.ndarray:
        if self.thread_pool.thread_count > 1:
            self.apply_update()
            self.back_up()
            self.update_metrics()
            return self.last_row[None]
        iterations = min(iterations, _ENTRIES_PER_CALL // (self.mdp.transitions.size + 1) + 1, _MAX_UPDATES_PER_CALL)
        log = np.empty((iterations, len(COLUMNS)))
        update_count, self.status = _run_iterations(self.mdp.rows, self.parameters, self.state, self.iteration, log)
        log[:update_count, 0] = self.backups + self.backups_per_update * np.arange(1, update_count + 1)
        self.iteration += update_count
        self.backups += self.backups_per_update * update_count
        self.last_row = log[update_count - 1]
        return log[:update_count]

    def apply_update(self) -> None:
        _apply_update(self.parameters, self.state)
        self.iteration += 1

    def redo_as_vi_update(self) -> None:
        """Replace the last update with a VI update. The integrator does not depend on the gains, so it is kept."""
        self.state.gains[:] = VI_GAINS
        np.add(self.state.previous, self.state.directions[0], out=self.state.x)
        _update_greedy_policy(self.parameters, self.state)

    def multiply_vectors(self, vectors: np.ndarray, products: np.ndarray) -> None:
        """Set each row of `products` to P times that row of `vectors`. Each row counts as one backup."""
        self.thread_pool.run_chunks(kernels.multiply_vectors, len(self.state.x), self.mdp.rows, vectors, products)
        self.backups += len(vectors)

    def back_up(self) -> None:
        self.multiply_vectors(self.state.state_vectors, self.state.expectations)
        _compute_residual(self.parameters, self.state)

    def update_metrics(self) -> None:
        self.last_row = np.full(len(COLUMNS), float(self.backups))
        self.status = _compute_metrics(self.parameters, self.state, self.iteration, self.last_row)

    def state_dict(self) -> dict[str, Any]:
        arrays = dict(zip(_STATE_KEYS, self.state, strict=True))
        return {"iteration": self.iteration, "backups": self.backups, "status": self.status, **arrays}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.iteration, self.backups, self.status = state["iteration"], state["backups"], state["status"]
        self.state = PidViState(*(state[key] for key in _STATE_KEYS))
