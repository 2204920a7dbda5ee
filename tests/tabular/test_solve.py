import numpy as np
import pytest
import random_mdps
from scipy import sparse
from slow_cases import mark_slow

import cpid
from cpid.tabular.mdp import examples
from cpid.tabular.planning import policy_iteration

TRANSITIONS = np.array([[[0.5, 0.5], [0.0, 1.0]], [[0.0, 1.0], [0.0, 1.0]]])
REWARDS = np.array([[5.0, 10.0], [-1.0, -np.inf]])


@pytest.mark.parametrize(
    "convert", [np.ndarray.tolist, np.float32, lambda array: sparse.coo_matrix(array.reshape(4, 2))]
)
def test_puterman_example_matches_closed_form(convert):
    solution = cpid.solve(convert(TRANSITIONS), REWARDS, 0.95)
    assert solution.values == pytest.approx([(5 - 5.5 * 0.95) / (0.525 * 0.05), -20], abs=1e-6)
    assert solution.policy.tolist() == [0, 0]


@pytest.mark.parametrize("task", ["evaluation", "control"])
@pytest.mark.parametrize("seeds", [range(42, 52), *mark_slow(range(30, 42), range(52, 90))])
def test_error_bound_holds_and_backups_are_bounded(task, seeds):
    for seed in seeds:
        problem = random_mdps.make_case(seed, task)
        solution = cpid.solve(*problem)
        assert solution.converged
        assert (
            abs(solution.values - random_mdps.solve_by_policy_iteration(*problem)).max() <= solution.error_bound <= 1e-6
        )
        assert solution.backups <= 2 * random_mdps.count_vi_backups(*problem)[0] + 85


def test_policy_formats():
    transitions, rewards = random_mdps.to_dense_arrays(examples.make_garnet(20, 3))
    rewards, rng = rewards + np.arange(3), np.random.default_rng(0)
    actions, table = rng.integers(3, size=20), rng.dirichlet(np.ones(3), 20)
    for policy, weights in [
        (2, np.eye(3)[[2] * 20]),
        ("uniform", np.full((20, 3), 1 / 3)),
        (actions, np.eye(3)[actions]),
        (table, table),
    ]:
        chain = np.einsum("sa,sat->st", weights, transitions)
        expected = np.linalg.solve(np.eye(20) - 0.9 * chain, (weights * rewards).sum(axis=1))
        assert cpid.solve(transitions, rewards, 0.9, policy=policy).values == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("perturbation", [np.nan, 1e3])
def test_vi_fallback_recovers_from_corrupt_evaluation(monkeypatch, perturbation):
    def corrupt_values(self, values, *_):
        values[::2] += perturbation
        return 8

    monkeypatch.setattr(policy_iteration.PreconditionedPid, "improve_values", corrupt_values)
    problem = (*random_mdps.to_dense_arrays(examples.make_chain_walk()), 0.99)
    solution = cpid.solve(*problem)
    assert solution.converged
    assert solution.values == pytest.approx(random_mdps.solve_by_policy_iteration(*problem), abs=1e-6)


@pytest.mark.parametrize("scale", [0, 1e-200, 1e12])
@pytest.mark.parametrize("discount", [0, 0.99])
def test_error_bound_holds_at_extreme_scales(scale, discount):
    transitions, rewards = random_mdps.to_dense_arrays(examples.make_chain_walk())
    solution = cpid.solve(transitions, rewards * scale, discount)
    expected = random_mdps.solve_by_policy_iteration(transitions, rewards, discount) * scale
    assert abs(solution.values - expected).max() <= solution.error_bound
    assert solution.converged == (scale < 1)


@pytest.mark.parametrize("method", ["policy_iteration", "vi", "pid_vi"])
@pytest.mark.parametrize("task", ["evaluation", "control"])
@pytest.mark.parametrize("seeds", [range(200, 225, 3), *mark_slow(range(200, 225))])
def test_values_across_scales_and_discounts(method, task, seeds):
    for seed in seeds:
        transitions, rewards, _ = random_mdps.make_case(seed, task, sizes=(8, 30))
        scale = 10.0 ** (seed - 212)
        discount = (0, 0.5, 0.99, 0.9999 if method == "policy_iteration" else 0.999)[seed % 4]
        expected = random_mdps.solve_by_policy_iteration(transitions, rewards, discount) * scale
        solution, max_abs_value = cpid.solve(transitions, rewards * scale, discount, method=method), abs(expected).max()
        assert abs(solution.values - expected).max() <= solution.error_bound + 1e-16 * max_abs_value / (1 - discount)
        assert solution.error_bound <= 1.001e-6 * max_abs_value
        assert solution.converged == (solution.error_bound <= 1e-6)


@pytest.mark.parametrize("method", ["policy_iteration", "vi", "pid_vi"])
def test_tiny_rewards_give_optimal_policy(method):
    solution = cpid.solve([[[1, 0], [0, 1]], [[0, 1], [0, 1]]], [[1e-10, 0], [2e-10, 2e-10]], 0.9, method=method)
    assert solution.converged
    assert solution.policy[0] == 1
    assert solution.values == pytest.approx([1.8e-9, 2e-9], rel=2e-6, abs=0)


@pytest.mark.parametrize("method", ["policy_iteration", "vi", "pid_vi"])
@pytest.mark.parametrize("penalty", [-1e12, -1e90])
def test_huge_penalty_matches_unavailable_action(method, penalty):
    transitions, rewards = random_mdps.to_dense_arrays(examples.make_garnet())
    is_forbidden = np.random.default_rng(0).random(rewards.shape) < [0.3, 0.3, 0.3, 0]
    penalized, missing = (
        cpid.solve(transitions, np.where(is_forbidden, reward, rewards), 0.99, method=method)
        for reward in (penalty, -np.inf)
    )
    assert penalized.converged
    assert penalized.values == pytest.approx(missing.values, abs=2e-6)


def test_deterministic_cycles_at_long_horizon():
    transitions = np.eye(200)[np.random.default_rng(42).integers(200, size=400)].reshape(200, 2, 200)
    rewards = np.zeros((200, 2))
    rewards[66, 0] = 1
    solution = cpid.solve(transitions, rewards, 0.999999)
    assert solution.backups < 1000
    expected = random_mdps.solve_by_policy_iteration(transitions, rewards, 0.999999)
    # One value is 0. On some CPUs, the last bit of the others moves it by 1.5e-5 over this horizon.
    assert abs(solution.values - expected).max() < 1e-9 * expected.max()


@pytest.mark.parametrize(
    ("gains", "first_gains"), [((1, 0.7, 0.2), [1, 0.7, 0.2]), ("adaptive", [1, 0, 0]), (None, [1, 0, 0])]
)
def test_history_has_one_row_per_iteration(gains, first_gains):
    problem = (*random_mdps.to_dense_arrays(examples.make_chain_walk()), 0.99)
    solution, vi_solution = cpid.solve(*problem, method="pid_vi", gains=gains), cpid.solve(*problem, method="vi")
    history = solution.history
    assert solution.values == pytest.approx(vi_solution.values, abs=2e-6)
    assert history["iteration"].tolist() == list(range(len(history)))
    assert len(history) < len(vi_solution.history) / 2
    assert history.loc[1, ["kp", "ki", "kd"]].tolist() == first_gains
    assert history.iloc[-1][["backups", "error_bound"]].tolist() == [solution.backups, solution.error_bound]


def test_multithreaded_solution_matches_and_input_is_unchanged():
    mdp = examples.make_garnet(40_000)
    rounded = mdp.transitions.astype(np.float32).astype(np.float64)
    original_data = rounded.data.copy()
    single_threaded, multithreaded = (
        cpid.solve(rounded, mdp.rewards.reshape(-1, 4), 0.99, threads=threads) for threads in (1, 2)
    )
    assert (
        abs(single_threaded.values - multithreaded.values).max()
        <= single_threaded.error_bound + multithreaded.error_bound
        <= 2e-6
    )
    np.testing.assert_array_equal(rounded.data, original_data)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"transitions": TRANSITIONS * [1, 0.8]}, "state 0, action 0 sum to 0.9"),
        ({"transitions": TRANSITIONS * [-1, 1]}, "state 0, action 0 has a negative"),
        ({"transitions": TRANSITIONS * [np.nan, 1]}, "state 0, action 0 has a negative or NaN probability"),
        ({"transitions": TRANSITIONS[0]}, r"shape \(2, 2, 2\)"),
        ({"rewards": [[0, np.nan], [0, 0]]}, "reward of state 0, action 1 is nan; it must be below"),
        ({"rewards": [[0, 0], [-np.inf, -np.inf]]}, "state 1 has no actions"),
        ({"discount": 1.1}, "discount must be a number from 0 to 1"),
        ({"method": "pidvi"}, "did you mean pid_vi"),
        ({"gains": (1, 0, 0)}, 'try method="pid_vi"'),
        ({"method": "pid_vi", "gains": "best"}, "auto, fixed, adaptive"),
        ({"method": "pid_vi", "gains": (1, np.nan, 0)}, "three numbers"),
        ({"max_iterations": 0}, "max_iterations must be at least 1"),
        ({"tolerance": np.nan}, "tolerance must be at least 0"),
        ({"policy": 1}, "action 1 in state 1, where it is unavailable"),
        ({"policy": [[0.5, 0.5], [0.5, 0.5]]}, "in state 1 must be at least 0 and sum to 1"),
        ({"policy": "greedy"}, 'other than "uniform" must be a rectangular array'),
    ],
)
def test_invalid_argument_error(arguments, expected):
    with pytest.raises(ValueError, match=expected):
        cpid.solve(**{"transitions": TRANSITIONS, "rewards": REWARDS, "discount": 0.9} | arguments)


def test_garnet_successors_are_distinct_and_uniform():
    matrix = examples.make_garnet(6, 3000, 4).transitions
    assert (np.diff(matrix.indptr) == 4).all()
    assert np.bincount(matrix.indices) / 18_000 == pytest.approx([4 / 6] * 6, abs=0.015)
