import numpy as np
import pytest
import random_mdps
from scipy import sparse

import cpid
from cpid.tabular.mdp import examples
from cpid.tabular.mdp.arrays import make_mdp_from_arrays

# The MDP toolboxes' forest example: 3 states, the actions wait and cut, and fire probability 0.1.
FOREST = np.array([[[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3])
FOREST_REWARDS = np.array([[0, 0], [0, 1], [4, 2]])
TRANSITION_REWARDS = np.broadcast_to(FOREST_REWARDS.T[:, :, None], FOREST.shape)


def to_object_array(matrices):
    array = np.empty(len(matrices), dtype=object)
    array[:] = [sparse.csr_matrix(matrix) for matrix in matrices]
    return array


@pytest.mark.parametrize(
    ("transitions", "rewards", "actions_first"),
    [
        (FOREST, FOREST_REWARDS, False),
        (FOREST, FOREST_REWARDS, True),
        (list(FOREST), TRANSITION_REWARDS, False),
        ([sparse.coo_array(FOREST[0]), FOREST[1]], FOREST_REWARDS, False),
        (to_object_array(FOREST), to_object_array(TRANSITION_REWARDS), False),
        (sparse.csr_array(FOREST.reshape(6, 3)), FOREST_REWARDS, True),
        (FOREST.swapaxes(0, 1), np.where(FOREST > 0, TRANSITION_REWARDS, np.nan).swapaxes(0, 1), False),
    ],
)
def test_forest_values_in_every_layout(transitions, rewards, actions_first):
    solution = cpid.solve(transitions, rewards, 0.9, actions_first=actions_first)
    assert solution.values == pytest.approx([26.244, 29.484, 33.484], abs=1e-6)
    assert solution.policy.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "convert", [np.asarray, list, np.ndarray.tolist, lambda array: sparse.csr_array(array.reshape(16, 4))]
)
def test_ambiguous_transitions_require_actions_first(convert):
    rng = np.random.default_rng(0)
    transitions, rewards = rng.dirichlet(np.ones(4), (4, 4)), rng.normal(size=(4, 4))
    expected = pytest.approx(random_mdps.solve_by_policy_iteration(transitions, rewards, 0.9), abs=1e-6)
    swapped = transitions.swapaxes(0, 1)
    with pytest.raises(ValueError, match=r"ambiguous; pass actions_first=False .* or actions_first=True"):
        cpid.solve(convert(swapped), rewards, 0.9)
    assert cpid.solve(convert(transitions), rewards, 0.9, actions_first=False).values == expected
    assert cpid.solve(convert(swapped), rewards, 0.9, actions_first=True).values == expected
    assert cpid.solve(convert(swapped), rewards, 0.9, actions_first=False).values != expected
    assert cpid.solve(list(map(sparse.csr_array, swapped)), rewards, 0.9).values == expected


def test_ambiguous_rewards_or_costs_require_actions_first():
    transitions, asymmetric = np.full((2, 2, 2), 0.5), np.arange(8.0).reshape(2, 2, 2)
    assert cpid.solve(transitions, [[0, 1], [2, 3]], 0).values.tolist() == [1, 3]
    for rewards, costs in ((asymmetric, None), ([0, 1], asymmetric)):
        with pytest.raises(ValueError, match="ambiguous"):
            make_mdp_from_arrays(transitions, rewards, costs)


def test_only_valid_layout_is_inferred():
    transitions, rewards = np.array([[[1, 0], [0, 0]], [[1, 0], [0, 1]]]), [[1, -np.inf], [0, 2]]
    for array in (transitions, transitions.swapaxes(0, 1)):
        assert cpid.solve(array, rewards, 0.5).values == pytest.approx([2, 4])


def test_builtin_mdp_with_as_many_actions_as_states():
    assert examples.make_garnet(4, 4).state_count == examples.make_slippery_grid(2).state_count == 4


def test_per_state_and_per_transition_rewards():
    assert make_mdp_from_arrays(FOREST, [1, 2, 3]).rewards.tolist() == [1, 1, 2, 2, 3, 3]
    rewards = np.broadcast_to([10.0, 20, 30], FOREST.shape).copy()
    rewards[1, 2] = -np.inf
    mdp = make_mdp_from_arrays(FOREST, rewards)
    assert mdp.rewards == pytest.approx([19, 10, 28, 10, 28])
    assert mdp.outcome_rewards.tolist() == [10, 20, 10, 10, 30, 10, 10, 30]


@pytest.mark.parametrize("method", ["policy_iteration", "pid_vi"])
@pytest.mark.parametrize("self_probability", [0, 0.97])
def test_dense_and_sparse_inputs_agree(method, self_probability):
    rng = np.random.default_rng(1)
    transitions = (1 - self_probability) * rng.dirichlet(np.ones(40), (40, 3)) + self_probability * np.eye(40)[:, None]
    rewards = np.where(rng.random((40, 3)) < [0, 0.2, 0.2], -np.inf, rng.normal(size=(40, 3)))
    for policy in (None, "uniform", 0):
        dense_solution, sparse_solution = (
            cpid.solve(matrix, rewards, 0.99, method=method, policy=policy)
            for matrix in (transitions, sparse.csr_array(transitions.reshape(-1, 40)))
        )
        assert (
            abs(dense_solution.values - sparse_solution.values).max()
            <= dense_solution.error_bound + sparse_solution.error_bound
            <= 2e-6
        )


@pytest.mark.parametrize(
    ("transitions", "rewards", "actions_first", "expected"),
    [
        (FOREST, FOREST_REWARDS.T, False, r"rewards must have shape \(3, 2\), \(3,\) or \(2, 3, 3\)"),
        (FOREST.swapaxes(0, 1), FOREST_REWARDS, True, r"shape \(2, 3, 3\), actions first; got \(3, 2, 3\)"),
        ([sparse.eye_array(3), sparse.eye_array(2)], FOREST_REWARDS, False, r"an \(S, S\) matrix for each action"),
        (sparse.eye_array(4, 3), FOREST_REWARDS, False, r"\(S·A, S\)"),
        (FOREST * [[[1]], [[0.5]]], FOREST_REWARDS, False, "state 0, action 1 sum to 0.5"),
        (sparse.csr_array((6, 3)), FOREST_REWARDS, False, "state 0, action 0 sum to 0"),
    ],
)
def test_invalid_shape_error(transitions, rewards, actions_first, expected):
    with pytest.raises(ValueError, match=expected):
        cpid.solve(transitions, rewards, 0.9, actions_first=actions_first)
