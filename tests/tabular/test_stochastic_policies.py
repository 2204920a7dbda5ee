"""A stochastic policy is preserved in `solution.csv` and `result.policy`, and when `algo.policy` reads them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cpid

pytestmark = pytest.mark.usefixtures("skip_run_plot")
STATES, ACTIONS = ["cool", "hot"], ["fast", "slow"]
TRANSITIONS = np.array([[[0.7, 0.3], [1, 0]], [[0, 1], [0.5, 0.5]]])
REWARDS, COSTS = np.array([[5, 1], [4, 0]]), np.array([[0, 0], [1, 0.2]])
DISCOUNT = 0.9


@pytest.fixture(autouse=True)
def _write_mdp_file():
    rows = [
        (STATES[state], ACTIONS[action], STATES[next_state], probability, REWARDS[state, action], COSTS[state, action])
        for (state, action, next_state), probability in np.ndenumerate(TRANSITIONS)
    ]
    columns = ["state", "action", "next_state", "probability", "reward", "cost"]
    pd.DataFrame(rows, columns=columns).to_csv("mdp.csv", index=False)


def train(algo, *overrides, **settings):
    return cpid.train("MdpFile", algo, overrides=["env.path=mdp.csv", *overrides], discount=DISCOUNT, **settings)


def evaluate_policy(policy, **settings):
    return train("policy_iteration", f"algo.policy={policy}", task="evaluation", tolerance=1e-10, **settings).policy


def compute_values(solution, rewards):
    table = solution.pivot(index="state", columns="action", values="probability").fillna(0).to_numpy()
    chain = np.einsum("sa,sat->st", table, TRANSITIONS)
    return np.linalg.solve(np.eye(2) - DISCOUNT * chain, (table * rewards).sum(axis=1))


def test_constrained_policy_has_reported_return_and_cost():
    result = train("pid_lagrangian", "env.start=cool", cost_limit=3, max_iterations=300, folder="run")
    assert result.summary["verdict"] == "met"
    assert "stochastic" in result.summary["message"]
    assert result.policy.equals(pd.read_csv("run/solution.csv"))
    assert result.policy["probability"].between(0.05, 0.95).any()
    assert compute_values(result.policy, COSTS)[0] == pytest.approx(result.summary["cost"]) == pytest.approx(3, 1e-3)
    assert compute_values(result.policy, REWARDS)[0] == pytest.approx(result.summary["return"])
    for name in ("solution.csv", "policy.csv"):
        pd.testing.assert_frame_equal(evaluate_policy(f"run/{name}"), result.policy, rtol=1e-9, atol=0)


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("[[0.25,0.75],[0,1]]", [["cool", "fast", 0.25], ["cool", "slow", 0.75], ["hot", "slow", 1]]),
        ("uniform", [["cool", "", 0.5], ["hot", "", 0.5]]),
        ("[[1,0],[0,1]]", [["cool", "fast"], ["hot", "slow"]]),
    ],
)
def test_evaluated_policy_round_trip(policy, expected):
    solution = evaluate_policy(policy, folder="run")
    assert solution.drop(columns="value").astype(object).fillna("").to_numpy().tolist() == expected
    pd.testing.assert_frame_equal(evaluate_policy("run/solution.csv"), solution)


def test_uniform_policy_round_trip_with_terminal_state():
    def evaluate_on_frozen_lake(policy, **settings):
        overrides = ["env.id=FrozenLake-v1", f"algo.policy={policy}"]
        return cpid.train("Gym", "policy_iteration", overrides=overrides, task="evaluation", **settings).policy

    solution = evaluate_on_frozen_lake("uniform", folder="run")
    assert len(solution) == 16
    pd.testing.assert_frame_equal(evaluate_on_frozen_lake("run/solution.csv"), solution)


def test_blank_action_without_probability_is_rejected():
    Path("policy.csv").write_text("state,action\ncool,fast\nhot,\n")
    with pytest.raises(ValueError, match="line 3 has no action"):
        evaluate_policy("policy.csv")


@pytest.mark.parametrize("names", [["NA", "null"], ["007", "7.50"], ["=1+1", "b"]])
def test_result_policy_keeps_state_names(names):
    rows = [f"{state},stay,{state},1,1" for state in names]
    Path("names.csv").write_text("\n".join(["state,action,next_state,probability,reward", *rows]))
    assert set(cpid.train("MdpFile", "vi", overrides=["env.path=names.csv"]).policy["state"]) == set(names)
