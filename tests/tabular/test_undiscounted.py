import gymnasium
import numpy as np
import pandas as pd
import pytest
import random_mdps
from conftest import run_expecting_error, run_expecting_success
from slow_cases import mark_slow

import cpid
from cpid.tabular.mdp import examples

pytestmark = pytest.mark.usefixtures("skip_run_plot")
METHODS = ("policy_iteration", "vi", "pid_vi")
NEARLY_1 = 1 - 1e-10


def make_gambler_mdp(goal, win_probability):
    """Sutton and Barto's gambler's problem. Its stake of 0 ties with every optimal action and never terminates."""
    transitions, rewards = np.zeros((goal + 1, goal // 2 + 1, goal + 1)), np.full((goal + 1, goal // 2 + 1), -np.inf)
    for capital in range(goal + 1):
        for stake in range(min(capital, goal - capital) + 1):
            transitions[capital, stake, capital + stake] += win_probability
            transitions[capital, stake, capital - stake] += 1 - win_probability
            rewards[capital, stake] = win_probability * (stake > 0 and capital + stake == goal)
    return transitions, rewards


@pytest.mark.parametrize("method", METHODS)
def test_gambler_values_match_bold_play(method):
    problem = make_gambler_mdp(100, 0.4)
    solution = cpid.solve(*problem, 1, method=method)
    assert solution.converged
    assert solution.values[[25, 50, 75]] == pytest.approx([0.16, 0.4, 0.64], abs=solution.error_bound + 1e-15)
    assert cpid.solve(*problem, 1, policy=solution.policy).values == pytest.approx(solution.values, abs=1e-5)


@pytest.mark.parametrize("discount", [0.9999, 1])
def test_auto_gains_do_not_overshoot_on_cycles(discount):
    vi_solution, pid_solution = (
        cpid.solve(*make_gambler_mdp(100, 0.4), discount, method=method) for method in ("vi", "pid_vi")
    )
    assert pid_solution.converged
    assert pid_solution.backups <= 1.2 * vi_solution.backups + 50


def test_frozen_lake_success_probability():
    run_expecting_success("algo=policy_iteration", "env=Gym", "env.id=FrozenLake-v1", "discount=1", "hydra.run.dir=run")
    solution = pd.read_csv("run/solution.csv")
    assert solution["value"][0] == pytest.approx(14 / 17, abs=1e-12)
    # The policy must leave the top row, where it could stay indefinitely at no loss of value.
    table, probabilities = gymnasium.make("FrozenLake-v1").unwrapped.P, np.zeros((16, 16))
    for state, action in enumerate(solution["action"]):
        for probability, successor, *_ in table[state][action]:
            probabilities[state, successor] += probability
    assert np.linalg.matrix_power(probabilities, 10_000)[0, 15] == pytest.approx(14 / 17)


def make_small_mdp(rng):
    """Many pairs have reward 0 or are deterministic, so cycles with positive, zero and negative reward occur."""
    state_count, action_count = rng.integers(2, 8), rng.integers(1, 4)
    transitions = np.zeros((state_count, action_count, state_count))
    for pair in np.ndindex(state_count, action_count):
        np.add.at(
            transitions[pair], rng.integers(state_count, size=2), rng.permutation(rng.choice([[1, 0], [0.25, 0.75]]))
        )
    transitions[-1] = np.eye(state_count)[-1]
    rewards = (rng.normal(size=(state_count, action_count)) - 0.7) * (rng.random((state_count, action_count)) < 0.6)
    rewards[-1] = 0
    return transitions, rewards


@pytest.mark.parametrize("method", ["policy_iteration", *mark_slow("vi", "pid_vi")])
def test_values_match_discounted_limit_or_are_rejected_as_unbounded(method):
    rejected_count = 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        (transitions, rewards), scale = make_small_mdp(rng), 10.0 ** rng.integers(-12, 13)
        limit = random_mdps.solve_by_policy_iteration(transitions, rewards, NEARLY_1)
        if abs(limit).max() > 1e5:
            with pytest.raises(ValueError, match=r"state \d") as error:
                cpid.solve(transitions, rewards * scale, 1, method=method, actions_first=False)
            assert abs(limit[int(str(error.value).split("state ")[1][0])]) > 1e5
            rejected_count += 1
            continue
        solution = cpid.solve(transitions, rewards * scale, 1, method=method, actions_first=False)
        assert solution.converged or scale > 1e6
        assert solution.values / scale == pytest.approx(limit, rel=1e-4, abs=1e-4)
        chain = (array[np.arange(len(rewards)), solution.policy][:, None] for array in (transitions, rewards))
        assert random_mdps.solve_by_policy_iteration(*chain, NEARLY_1) == pytest.approx(limit, rel=1e-4, abs=1e-4)
    assert 10 < rejected_count < 40


def test_large_shortest_path_within_error_bound():
    mdp = examples.make_slippery_grid(50, slip=0)
    solution = cpid.solve(mdp.transitions, mdp.rewards.reshape(-1, 4), 1)
    distances = np.add.outer(np.arange(50), np.arange(50)).ravel()[::-1]
    assert abs(solution.values + distances).max() <= solution.error_bound < 1e-9


def test_zero_sum_cycle_is_rejected_only_if_ill_defined():
    transitions = [[[0, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 0, 1]], [[0, 0, 1], [0, 0, 1]]]
    assert cpid.solve(transitions, [[1, 0], [-1, 5], [0, 0]], 1).values == pytest.approx([6, 5, 0])
    with pytest.raises(ValueError, match="use policy_iteration"):
        cpid.solve(transitions, [[1, 0], [-1, 5], [0, 0]], 1, method="vi")
    with pytest.raises(ValueError, match="its return does not converge"):
        cpid.solve(transitions, [[1, -9], [-1, -9], [0, 0]], 1)


def test_unbounded_values_are_rejected_before_directory_is_created(tmp_path):
    assert "state 0 has no finite value" in run_expecting_error(
        "algo=vi", "env=ChainWalk", "discount=1", "hydra.run.dir=run"
    )
    assert not (tmp_path / "run").exists()
