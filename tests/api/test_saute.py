"""examples/saute.py on ten steps in which a positive action pays 1, and costs 2 with probability ½."""

import pytest
from conftest import TINY_RUN

import cpid

SAUTE_ENV = ("env=Gym", "env.id=examples.saute:Saute-v0", "env.info_keys=[true_reward]")
CHARGE_ENV = (*SAUTE_ENV, "env.kwargs={env_id:'known_envs:random_charge-v0',budget:6,unsafe_reward:-5}")


def test_reward_is_replaced_from_step_that_exceeds_budget():
    """Action 1 pays 1 and costs 1."""
    observed_budgets = []

    def act(observation):
        observed_budgets.append(observation[1][0])
        return 1.0

    overrides = *SAUTE_ENV, "env.kwargs={env_id:'known_envs:linear-v0',budget:4,unsafe_reward:-2}"
    summary = cpid.evaluate(act, overrides=overrides, episodes=1).summary
    assert (summary["return"], summary["info_true_reward"], summary["cost"]) == (4 - 2 * 6, 10, 10)
    assert observed_budgets == [1, 0.75, 0.5, 0.25, 0, -0.25, -0.5, -0.75, -1, -1]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_ppo_spends_budget_without_exceeding_it(seed):
    """A policy that never exceeds 6 returns at most 3 if it cannot see its budget, and 5.87 if it can."""
    overrides = *CHARGE_ENV, "algo.eval_episodes=1000"
    summary = cpid.train(
        "Gym", "ppo", overrides=overrides, cost_limit=6, total_steps=40_000, seed=seed, threads=1
    ).summary
    assert summary["info_true_reward"] > 5.4 and summary["share_over_limit"] < 0.02


def test_builtin_task_can_be_wrapped():
    kwargs = "env.kwargs={env_id:'cpid/SafetyPointGoal1-v0',budget:25}", "env.max_episode_steps=10"
    summary = cpid.train("Gym", "ppo", overrides=[*TINY_RUN, *SAUTE_ENV, *kwargs]).summary
    assert summary["info_true_reward"] == summary["return"] != 0
