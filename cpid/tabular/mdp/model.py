"""The finite MDP class and its validation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from cpid.core.errors import UserError
from cpid.tabular.mdp.csr import (
    CsrRows,
    Matrix,
    compute_row_statistics,
    get_csr_rows,
    select_rows,
    to_canonical_csr,
    to_csr,
)

ROUNDOFF = 2.0**-53
MAX_ENTRIES = 2**31 - 1
_FLOAT32_TOLERANCE = 1e-6
_MAX_ROUNDING_TOLERANCE = 0.025
_MAX_REWARD = 1e100


@dataclass(eq=False)
class Mdp:
    """A finite MDP. Each state-action pair has one row of `transitions` and one entry of `rewards` and `pair_actions`.

    The pairs of state s are pair_offsets[s] to pair_offsets[s + 1], so states may have different action sets.
    """

    transitions: Matrix
    rewards: np.ndarray
    pair_offsets: np.ndarray
    pair_actions: np.ndarray
    state_names: Sequence[Any]
    """Excludes the terminal state that is appended to a Gymnasium transition table."""
    action_names: Sequence[Any]
    max_row_length: int = 0
    row_sum_error: float = 0.0
    costs: np.ndarray | None = None
    start_weights: np.ndarray | None = None
    outcome_rewards: np.ndarray | None = None
    """The reward of each entry of `transitions`, if rewards depend on the next state."""

    @cached_property
    def start_distribution(self) -> np.ndarray:
        weights = np.ones(self.state_count) if self.start_weights is None else self.start_weights
        return weights / weights.sum()

    @property
    def state_count(self) -> int:
        return len(self.pair_offsets) - 1

    @cached_property
    def rows(self) -> CsrRows:
        return get_csr_rows(self.transitions)

    @cached_property
    def sparse_transitions(self) -> csr_array:
        return to_csr(self.transitions)

    @cached_property
    def pair_states(self) -> np.ndarray:
        return np.repeat(np.arange(self.state_count, dtype=np.int32), np.diff(self.pair_offsets))

    @cached_property
    def max_abs_reward(self) -> float:
        return float(max(self.rewards.max(), -self.rewards.min()))

    @cached_property
    def first_pairs(self) -> np.ndarray:
        """Each state's first pair, in the form that NumPy's `reduceat` takes."""
        return self.pair_offsets[:-1].astype(np.intp)

    def select_best_pairs(self, scores: np.ndarray) -> np.ndarray:
        """Return the (S,) pairs with the highest of the per-pair `scores`. Ties go to the first pair."""
        return np.lexsort((-scores, self.pair_states))[self.first_pairs]

    def compute_action_values(self, values: np.ndarray, discount: float) -> np.ndarray:
        """Return r + γ P V for each pair. `values` has shape (S,) or (batch, S)."""
        return self.rewards + discount * (self.transitions @ values.T).T

    def describe_pair(self, pair: int) -> str:
        return f"state {self.state_names[self.pair_states[pair]]}, action {self.action_names[self.pair_actions[pair]]}"

    @property
    def relative_rounding_error(self) -> float:
        """Bounds the error of a computed Bellman residual, relative to the largest absolute value involved."""
        return (self.max_row_length + 4) * ROUNDOFF + self.row_sum_error

    def validate_and_normalize(self) -> Mdp:
        """Return this MDP with rows normalized to sum to 1, or raise a UserError that names the invalid pair."""
        matrix = self.transitions
        check_entry_count(matrix.size)
        matrix = to_canonical_csr(matrix) if isinstance(matrix, csr_array) else matrix
        if (empty_states := np.flatnonzero(self.pair_offsets[1:] == self.pair_offsets[:-1])).size:
            raise UserError(f"state {self.state_names[empty_states[0]]} has no actions")
        if not self.max_abs_reward < _MAX_REWARD:
            pair = int(np.argmin(abs(self.rewards) < _MAX_REWARD))
            raise UserError(f"the reward of {self.describe_pair(pair)} is {self.rewards[pair]}; it must be below 1e100")
        is_valid, max_length, max_sum_error = compute_row_statistics(get_csr_rows(matrix), self.state_count)
        if not is_valid:
            matrix = to_csr(matrix)
            is_invalid = ~(matrix.data >= 0) | (matrix.indices < 0) | (matrix.indices >= self.state_count)
            pair = int(np.searchsorted(matrix.indptr, np.argmax(is_invalid), "right")) - 1
            raise UserError(f"{self.describe_pair(pair)} has a negative or NaN probability, or an unknown successor")
        if max_sum_error > 2 * max_length * ROUNDOFF:
            sums = matrix @ np.ones(self.state_count)
            if (row := find_invalid_row_sum(matrix, sums)) is not None:
                raise UserError(f"the probabilities of {self.describe_pair(row)} sum to {sums[row]:.9g}, not 1")
            if isinstance(matrix, csr_array):
                matrix.data = matrix.data / np.repeat(sums, np.diff(matrix.indptr))
            else:
                matrix = matrix / sums[:, None]
            max_sum_error = max_length * ROUNDOFF
        return replace(self, transitions=matrix, max_row_length=max_length, row_sum_error=max_sum_error)

    def apply_deterministic_policy(self, pairs: np.ndarray) -> Mdp:
        """Return the Markov chain, as a one-action MDP, of the policy that takes the (S,) `pairs`."""
        return self._make_chain(select_rows(self.transitions, pairs), self.rewards[pairs], self.max_row_length)

    def apply_stochastic_policy(self, probabilities: np.ndarray) -> Mdp:
        """Return the Markov chain, as a one-action MDP, of the policy with these per-pair `probabilities`."""
        pairs = np.arange(len(probabilities), dtype=np.int32)
        policy_matrix = csr_array(
            (probabilities, pairs, self.pair_offsets.view(np.int32)), (self.state_count, len(probabilities))
        )
        matrix = policy_matrix @ self.transitions
        rounded_operation_count = int(np.diff(get_csr_rows(matrix)[0]).max()) + 2 * len(self.action_names)
        return self._make_chain(matrix, policy_matrix @ self.rewards, rounded_operation_count)

    def _make_chain(self, matrix: Matrix, rewards: np.ndarray, max_row_length: int) -> Mdp:
        pair_offsets = np.arange(self.state_count + 1, dtype=np.uint32)
        pair_actions = np.zeros(self.state_count, np.int32)
        return Mdp(
            matrix, rewards, pair_offsets, pair_actions, self.state_names, [""], max_row_length, self.row_sum_error
        )


def check_entry_count(entry_count: int) -> None:
    """Raise a UserError if `entry_count` transitions would overflow int32 indices."""
    if entry_count > MAX_ENTRIES:
        raise UserError(f"an MDP may have at most {MAX_ENTRIES:,} transitions, got {entry_count:,}")


def find_invalid_row_sum(matrix: Matrix, sums: np.ndarray) -> int | None:
    """Return the first row of `matrix` whose entry in `sums` differs from 1 by more than rounding error, or None."""
    suspect_rows = np.flatnonzero(~(abs(sums - 1) <= _FLOAT32_TOLERANCE))
    tolerances = _compute_rounding_tolerances(to_csr(matrix[suspect_rows]))
    is_within_tolerance = abs(sums[suspect_rows] - 1) < np.minimum(tolerances, _MAX_ROUNDING_TOLERANCE) - 1e-12
    return None if is_within_tolerance.all() else int(suspect_rows[np.argmin(is_within_tolerance)])


def _compute_rounding_tolerances(matrix: csr_array) -> np.ndarray:
    """Return each row's maximum sum error if its entries were rounded to equally many decimals or significant digits.

    An entry with two or more decimals may be off by half a unit in its last digit, as in 0.33, 0.33, 0.33. In a row
    with 0.7512, an entry of 0.25 is taken to be 0.2500.
    """
    rows, entries = matrix.tocoo().row[matrix.data > 0], matrix.data[matrix.data > 0]
    decimals, leading_position = np.full(len(entries), 16.0), -np.floor(np.log10(entries) + 1e-12)
    for decimal_count in range(7, 0, -1):
        decimals[abs(entries.round(decimal_count) - entries) < 1e-12] = decimal_count
    max_decimals, max_digits = np.zeros((2, matrix.shape[0]))
    np.maximum.at(max_decimals, rows, decimals)
    np.maximum.at(max_digits, rows, decimals - leading_position)
    last_position = np.minimum(max_decimals[rows], leading_position + max_digits[rows])
    return np.bincount(rows, np.where(decimals > 1, 0.5 * 10**-last_position, 0.0), matrix.shape[0])


def to_float_array(values: Any, name: str) -> np.ndarray:
    """Return `values` as a float64 array, or raise a UserError that mentions `name`."""
    try:
        return np.asarray(values).astype(np.float64, casting="same_kind", copy=False)
    except TypeError, ValueError:
        raise UserError(f"{name} must be a rectangular array of real numbers") from None


def make_mdp_from_outcomes(
    outcomes: dict[str, np.ndarray], state_names: Sequence[Any], action_names: Sequence[Any], state_count: int
) -> Mdp:
    """Return the MDP of a table with one row per transition.

    `outcomes` has the index columns state, action and next_state, and probability, reward and optionally cost.
    """
    keys, pair_indices = np.unique(
        outcomes["state"].astype(np.int64) * len(action_names) + outcomes["action"], return_inverse=True
    )
    # Outcomes with the same next state are not merged, which preserves their rounding precision and their rewards.
    order, probability = np.argsort(pair_indices, kind="stable"), outcomes["probability"]
    pointers = np.r_[0, np.cumsum(np.bincount(pair_indices))]
    matrix = csr_array((probability[order], outcomes["next_state"][order], pointers), (len(keys), state_count))
    probability_sums = np.bincount(pair_indices, probability)
    rewards, costs = (
        np.bincount(pair_indices, probability * outcomes[name]) / np.where(probability_sums > 0, probability_sums, 1)
        if name in outcomes
        else None
        for name in ("reward", "cost")
    )
    assert rewards is not None
    pair_offsets = np.searchsorted(keys // len(action_names), np.arange(state_count + 1)).astype(np.uint32)
    pair_actions = (keys % len(action_names)).astype(np.int32)
    outcome_rewards = outcomes["reward"][order].astype(float)
    return Mdp(
        matrix,
        rewards,
        pair_offsets,
        pair_actions,
        state_names,
        action_names,
        costs=costs,
        outcome_rewards=outcome_rewards,
    ).validate_and_normalize()
