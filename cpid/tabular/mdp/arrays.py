"""Builds an MDP from arrays: states first as in Puterman and QuantEcon, or actions first as in the MDP toolboxes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from cpid.core.errors import UserError
from cpid.tabular.mdp.csr import Matrix, to_csr
from cpid.tabular.mdp.model import Mdp, check_entry_count, to_float_array

_DENSITY_SAMPLE_ROWS = 31
_MIN_DENSE_FRACTION = 0.15


class AmbiguousLayoutError(UserError):
    """S = A, and the arrays describe two different valid MDPs depending on the order of their axes."""

    @staticmethod
    def format_message(states_first_argument: str, actions_first_argument: str) -> str:
        return (
            "the MDP has as many actions as states, so the layout of its arrays is ambiguous; pass "
            f"{states_first_argument} if they are indexed by (state, action, next state), or {actions_first_argument} "
            "if by (action, state, next state), as in a list of one matrix for each action"
        )


def make_mdp_from_arrays(
    transitions: Any,
    rewards: Any,
    costs: Any = None,
    *,
    actions_first: bool | None = None,
    allow_dense: bool = False,
) -> Mdp:
    """Return the MDP of arrays in any layout that `cpid.solve` accepts. `costs` has the layouts of `rewards`.

    If `actions_first` is None the layout is inferred, and AmbiguousLayoutError is raised where that is impossible.
    `allow_dense` keeps a transition array with few zeros dense.
    """
    transitions = _convert_input(transitions, "transitions")
    build = partial(_build_mdp, transitions, rewards, costs, allow_dense)
    if actions_first is not None or not _has_ambiguous_shape(transitions):
        return build(bool(actions_first))
    candidates, errors = [], []
    for layout in (False, True):
        try:
            candidates.append(build(layout))
        except UserError as error:
            errors.append(error)
    if not candidates:
        raise errors[0]
    if not _are_equal(candidates[0], candidates[-1]):
        raise AmbiguousLayoutError(AmbiguousLayoutError.format_message("actions_first=False", "actions_first=True"))
    return candidates[0]


def _has_ambiguous_shape(transitions: Any) -> bool:
    """Return whether S = A. A list of sparse matrices always has one matrix for each action."""
    if _is_sparse_list(transitions) or transitions.ndim < 2:
        return False
    state_count = transitions.shape[-1]
    return transitions.shape in ((state_count,) * 3, (state_count**2, state_count))


def _are_equal(first: Mdp, second: Mdp) -> bool:
    arrays = (
        (mdp.pair_offsets, mdp.pair_actions, mdp.rewards, mdp.costs, mdp.outcome_rewards) for mdp in (first, second)
    )
    difference = first.sparse_transitions - second.sparse_transitions
    return all(map(np.array_equal, *arrays, strict=True)) and not difference.count_nonzero()


def _build_mdp(transitions: Any, rewards: Any, costs: Any, allow_dense: bool, actions_first: bool) -> Mdp:
    rewards = _convert_input(rewards, "rewards")
    sizes = rewards.shape if isinstance(rewards, np.ndarray) and rewards.ndim == 2 else ("S", "A")
    matrix, actions_first = _to_pair_matrix(transitions, "transitions", actions_first, sizes)
    check_entry_count(matrix.size)
    if not (allow_dense and _is_dense(matrix)):
        matrix = to_csr(matrix)
    state_count, action_count = matrix.shape[1], matrix.shape[0] // matrix.shape[1]
    rewards, outcome_rewards = _compute_expected_rewards(rewards, "rewards", matrix, actions_first)
    if costs is not None:
        costs, _ = _compute_expected_rewards(costs, "costs", matrix, actions_first)
        if not np.isfinite(costs).all():
            raise UserError("costs must be finite")

    pair_offsets = np.arange(0, state_count * action_count + 1, action_count, dtype=np.uint32)
    pair_actions = np.tile(np.arange(action_count, dtype=np.int32), state_count)
    if not (is_available := rewards != -np.inf).all():
        costs = None if costs is None else costs[is_available]
        if outcome_rewards is not None:
            outcome_rewards = outcome_rewards[np.repeat(is_available, np.diff(to_csr(matrix).indptr))]
        pair_offsets = np.r_[0, np.cumsum(is_available)][pair_offsets].astype(np.uint32)
        matrix = matrix[np.flatnonzero(is_available)]
        rewards = rewards[is_available]
        pair_actions = pair_actions[is_available]
    names = range(state_count), range(action_count)
    mdp = Mdp(matrix, rewards, pair_offsets, pair_actions, *names, costs=costs, outcome_rewards=outcome_rewards)
    return mdp.validate_and_normalize()


def _is_dense(matrix: Matrix) -> bool:
    if not isinstance(matrix, np.ndarray):
        return False
    sample = matrix[:: len(matrix) // _DENSITY_SAMPLE_ROWS | 1]
    return int(np.count_nonzero(sample != 0)) >= _MIN_DENSE_FRACTION * sample.size


def _is_sparse_list(value: Any) -> bool:
    return isinstance(value, Sequence) and any(map(sparse.issparse, value))


def _convert_input(value: Any, name: str) -> Any:
    """Return a sparse matrix or a list of them unchanged, and anything else as a float array."""
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1:
        value = list(value)
    return value if sparse.issparse(value) or _is_sparse_list(value) else to_float_array(value, name)


def _to_pair_matrix(value: Any, name: str, actions_first: bool, sizes: Sequence[object]) -> tuple[Matrix, bool]:
    """Return the matrix whose row is s·A + a, and whether the actions came first. `sizes` is for messages."""
    value = _convert_input(value, name)
    if isinstance(value, np.ndarray):
        if value.ndim == 3 and value.size:
            first_size, second_size, state_count = value.shape
            if first_size == state_count and not actions_first:
                return np.ascontiguousarray(value).reshape(-1, state_count), False
            if second_size == state_count:
                return np.ascontiguousarray(value.swapaxes(0, 1)).reshape(-1, state_count), True
        expected_shape = (
            "({1}, {0}, {0}), actions first" if actions_first else "({0}, {1}, {0}), or ({1}, {0}, {0}) actions first"
        )
        raise UserError(f"{name} must have shape {expected_shape.format(*sizes)}; got {value.shape}")
    if _is_sparse_list(value):
        shapes = {np.shape(matrix) for matrix in value}
        if len(shapes) > 1 or np.shape(value[0]) != np.shape(value[0])[-1:] * 2:
            raise UserError(f"a list of {name} must have an (S, S) matrix for each action; got {sorted(shapes)}")
        value, actions_first = sparse.vstack([csr_array(matrix) for matrix in value], "csr"), True
    if value.ndim != 2 or 0 in value.shape or value.shape[0] % value.shape[1] or value.dtype.kind == "c":
        raise UserError(f"sparse {name} must be real and have shape (S·A, S); got {value.shape}")
    matrix = csr_array(value)
    if actions_first:
        matrix = matrix[np.arange(matrix.shape[0]).reshape(-1, matrix.shape[1]).T.ravel()]
    return matrix, actions_first


def _compute_expected_rewards(
    value: Any, name: str, matrix: Matrix, actions_first: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return each pair's expected reward or cost, and each sparse entry's if it depends on the next state."""
    value, (pair_count, state_count) = _convert_input(value, name), matrix.shape
    action_count = pair_count // state_count
    if sparse.issparse(value) and value.shape == (state_count, action_count):
        value = to_float_array(value.toarray(), name)
    if isinstance(value, np.ndarray) and value.shape in ((state_count,), (state_count, action_count)):
        means = np.repeat(value, action_count) if value.ndim == 1 else np.require(value, requirements=["C", "W"])
        return means.ravel(), None
    full_shape = (action_count, state_count, state_count) if actions_first else (state_count, action_count, state_count)
    has_wrong_shape = isinstance(value, np.ndarray) and value.shape != full_shape
    table = value if has_wrong_shape else _to_pair_matrix(value, name, actions_first, (state_count, action_count))[0]
    if has_wrong_shape or table.shape != matrix.shape:
        raise UserError(
            f"transitions has {state_count} states and {action_count} actions, so {name} must have shape "
            f"{state_count, action_count}, {(state_count,)} or {full_shape}; got {table.shape}"
        )
    # The reward of a zero-probability transition is ignored, even if it is infinite.
    sparse_matrix = to_csr(matrix)
    rows = np.repeat(np.arange(pair_count), np.diff(sparse_matrix.indptr))
    outcome_rewards = np.where(sparse_matrix.data > 0, table[rows, sparse_matrix.indices], 0.0)
    row_sums = np.bincount(rows, sparse_matrix.data, pair_count)
    means = np.bincount(rows, sparse_matrix.data * outcome_rewards, pair_count) / np.where(row_sums > 0, row_sums, 1)
    if (empty_rows := np.flatnonzero(row_sums == 0)).size:
        means[empty_rows[to_csr(table[empty_rows]).min(axis=1).toarray() == -np.inf]] = -np.inf
    return means, outcome_rewards if sparse_matrix is matrix else None
