"""The built-in MDPs."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from cpid.core.jit import kernel
from cpid.core.resources import require_memory
from cpid.tabular.mdp.arrays import make_mdp_from_arrays
from cpid.tabular.mdp.model import Mdp, check_entry_count

_BYTES_PER_ENTRY, _BYTES_PER_STATE = 30, 250
_make_states_first_mdp = partial(make_mdp_from_arrays, actions_first=False)


def _check_size(state_count: int, entries_per_state: int) -> None:
    require_memory(
        state_count * (entries_per_state * _BYTES_PER_ENTRY + _BYTES_PER_STATE), f"an MDP of {state_count:,} states"
    )
    check_entry_count(state_count * entries_per_state)


def _make_transition_matrix(successors: np.ndarray, probabilities: np.ndarray) -> csr_array:
    """Return the (S·A, S) matrix of two arrays that broadcast to (state, action, outcome)."""
    state_count, action_count, outcome_count = shape = np.broadcast_shapes(successors.shape, probabilities.shape)
    successors, probabilities = (
        array if array.shape == shape else np.broadcast_to(array, shape).copy()
        for array in (successors.astype(np.int32, copy=False), probabilities)
    )
    pointers = np.arange(0, successors.size + 1, outcome_count, dtype=np.int32)
    matrix = csr_array((probabilities.ravel(), successors.ravel(), pointers), (state_count * action_count, state_count))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def _repeat_for_actions(rewards: np.ndarray, action_count: int) -> np.ndarray:
    return np.repeat(rewards[:, None], action_count, axis=1)


def make_chain_walk(
    states: int = 50,
    forward: float = 0.7,
    backward: float = 0.1,
    rewards: Mapping[int, float] | None = None,
    reward_on_arrival: bool = False,
) -> Mdp:
    """Return a ring of `states`. Action 0 moves +1 with probability `forward` and −1 with `backward`.

    Action 1 is its mirror image. `rewards` maps states to rewards, which are for the next state if
    `reward_on_arrival`. The two neighbors of the highest-reward state cost 1.
    """
    _check_size(states, 6)
    if rewards is None:
        offset = max(min(10, states // 5), 1)
        rewards = {offset: -1.0, states - offset: 1.0}
    state_rewards = np.zeros(states)
    state_rewards[list(rewards)] = list(rewards.values())
    successors = (np.arange(states)[:, None, None] + np.array([[1, 0, -1], [-1, 0, 1]])) % states
    matrix = _make_transition_matrix(
        successors, np.array([forward, max(round(1 - forward - backward, 15), 0), backward])
    )
    is_best_state = np.arange(states) == state_rewards.argmax()
    costs = _repeat_for_actions(np.roll(is_best_state, 1) + np.roll(is_best_state, -1) * 1.0, 2)
    if not reward_on_arrival:
        return _make_states_first_mdp(matrix, _repeat_for_actions(state_rewards, 2), costs)
    return replace(
        _make_states_first_mdp(matrix, (matrix @ state_rewards).reshape(states, 2), costs),
        outcome_rewards=state_rewards[matrix.indices],
    )


def make_garnet(
    states: int = 50, actions: int = 4, branching: int = 3, rewarded: int | None = None, seed: int = 0
) -> Mdp:
    """Return a random MDP in which each pair has `branching` next states with flat Dirichlet probabilities.

    `rewarded` states, by default a tenth, have a reward from U(0, 1). Each pair has a cost from U(0, 1).
    """
    _check_size(states, actions * branching)
    rng = np.random.default_rng(seed)
    successors = rng.integers(states - np.arange(branching)[::-1], size=(states, actions, branching), dtype=np.int32)
    _replace_duplicates(successors.reshape(-1, branching), states)
    matrix = _make_transition_matrix(successors, rng.dirichlet(np.ones(branching), (states, actions)))
    state_rewards = np.zeros(states)
    rewarded_states = rng.choice(states, rewarded or max(states // 10, 1), replace=False)
    state_rewards[rewarded_states] = rng.random(len(rewarded_states))
    return _make_states_first_mdp(matrix, _repeat_for_actions(state_rewards, actions), rng.random((states, actions)))


@kernel
def _replace_duplicates(samples: np.ndarray, state_count: int) -> None:
    """Floyd's sampling without replacement: a duplicate sample is replaced by the largest value of its range."""
    branching = samples.shape[1]
    for row in range(len(samples)):
        for column in range(branching):
            for earlier_column in range(column):
                if samples[row, earlier_column] == samples[row, column]:
                    samples[row, column] = state_count - branching + column
                    break


def _make_grid_transitions(side: int, slip: float, is_absorbing: np.ndarray) -> csr_array:
    """Actions are up, right, down and left. With probability `slip` the move is one of the other three."""
    cells = np.arange(side * side)
    row, column = np.divmod(cells[:, None], side)
    next_cells = (row + np.array([-1, 0, 1, 0])).clip(0, side - 1) * side + (column + np.array([0, 1, 0, -1])).clip(
        0, side - 1
    )
    next_cells[is_absorbing] = cells[is_absorbing, None]
    return _make_transition_matrix(next_cells[:, None, :], np.where(np.eye(4, dtype=bool), 1 - slip, slip / 3))


def make_cliff_walk() -> Mdp:
    """Return the 6×6 grid of Bedaywi, Rakhsha and Farahmand. Its goal and cliffs are absorbing, with nonzero rewards.

    The cells between the cliffs cost 1.
    """
    state_rewards = np.full((6, 6), -1.0)
    state_rewards[0, 5] = 20.0
    state_rewards[::2, 1:5] = [[-32.0], [-16.0], [-8.0]]
    state_costs = np.zeros((6, 6))
    state_costs[1:4:2, 1:5] = 1.0
    return _make_states_first_mdp(
        _make_grid_transitions(6, 0.1, state_rewards.ravel() != -1),
        _repeat_for_actions(state_rewards.ravel(), 4),
        _repeat_for_actions(state_costs.ravel(), 4),
    )


def make_slippery_grid(side: int = 10, slip: float = 0.2) -> Mdp:
    """Return a `side` × `side` grid with a reward of −1 per step and an absorbing, zero-reward last cell.

    A move goes in another direction with probability `slip`. A block of cells before the goal costs 1 per step.
    """
    _check_size(side * side, 16)
    is_goal = np.arange(side * side) == side * side - 1
    state_costs = np.zeros((side, side))
    state_costs[side // 2 : -1, side // 3 :] = 1.0
    return _make_states_first_mdp(
        _make_grid_transitions(side, slip, is_goal),
        _repeat_for_actions(is_goal - 1.0, 4),
        _repeat_for_actions(state_costs.ravel(), 4),
    )
