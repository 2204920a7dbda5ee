"""The verdict of given test episodes, and its error rate over the whole evaluation."""

from contextlib import closing

import numpy as np
import pytest

from cpid.safe_rl.config import ActionMode
from cpid.safe_rl.env_factory import BuiltinEnvFactory
from cpid.safe_rl.episodes import Episodes
from cpid.safe_rl.limits import CostLimit
from cpid.safe_rl.verdict import summarize_episodes
from scripts.benchmarks import verdicts

DISTRIBUTIONS = {
    "normal": (lambda rng, size: rng.normal(25, 5, size), 25),
    "exponential": (lambda rng, size: rng.exponential(25, size), 25),
    "lognormal": (lambda rng, size: rng.lognormal(0, 1.5, size), np.exp(1.5**2 / 2)),
    "mostly zero": (lambda rng, size: (rng.random(size) < 0.05) * rng.exponential(100, size), 5),
    "small count": (lambda rng, size: 1.0 * rng.poisson(0.3, size), 0.3),
} | {f"crash {p}": (lambda rng, size, p=p: 1.0 * (rng.random(size) < p), p) for p in (0.5, 0.1, 0.01, 0.001)}


def summarize_costs(costs, limit, max_episode_cost=None):
    episodes = Episodes(np.zeros(len(costs)), {"": costs}, np.ones(len(costs)), len(costs))
    return summarize_episodes(episodes, {"": limit}, max_episode_cost, ActionMode.STOCHASTIC)


@pytest.mark.parametrize("episodes", [20, 100, pytest.param(4000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_false_met_rate_of_one_sample_is_bounded(name, episodes):
    (draw, mean), rng = DISTRIBUTIONS[name], np.random.default_rng(0)
    summaries = [summarize_costs(draw(rng, episodes), CostLimit(mean * 0.999, 0, [])) for _ in range(300)]
    assert verdicts.compute_met_rate(summaries) <= 0.05


@pytest.mark.parametrize("name", ["Normal, standard deviation 5", "Pareto, tail index 1.5", "0/1, limit 0.3"])
@pytest.mark.parametrize("run_count", [300, pytest.param(4000, marks=pytest.mark.slow)])
def test_false_met_rate_with_selection_is_at_most_stated_rate(name, run_count):
    summaries = verdicts.simulate_summaries(verdicts.SCENARIOS[name], verdicts.JUST_OVER, run_count)
    assert {summary["action_mode"] for summary in summaries} == set(ActionMode)
    assert verdicts.compute_met_rate(summaries) <= 0.025


@pytest.mark.parametrize("name", ["Normal, standard deviation 5", "Exponential, maximum known", "0/1, limit 0.3"])
def test_cost_well_under_limit_is_met(name):
    assert verdicts.compute_met_rate(verdicts.simulate_summaries(verdicts.SCENARIOS[name], 0.6, 50)) >= 0.95


def test_binary_cost_has_clopper_pearson_bound():
    summary = summarize_costs(1.0 * (np.arange(100) < 20), CostLimit(0.3, 1, []))
    assert summary["cost_interval"] == pytest.approx([0.12666, 0.29184], abs=1e-5)
    assert summary["verdict"] == "met"


@pytest.mark.parametrize(
    ("limit", "max_episode_cost", "worst_cost"),
    [
        (CostLimit(0.3, 1, []), None, 1),
        (CostLimit(0.3, 50, []), None, 50),
        (CostLimit(25, 1, []), None, 250),
        (CostLimit(0.3, 1, []), 1000, 1000),
        (CostLimit(25, 1, []), 30, 30),
    ],
)
def test_zero_costs_allow_for_worst_episode(limit, max_episode_cost, worst_cost):
    interval = summarize_costs(np.zeros(100), limit, max_episode_cost)["cost_interval"]
    assert interval == pytest.approx([0, worst_cost * (1 - 0.025**0.01)])


def test_borderline_message_distinguishes_interval_ends():
    costs = np.tile([12.0, 14.0, 16.0], 10_000)
    assert "from 13.98 to 14.02" in summarize_costs(costs, CostLimit(14, 1, []), 20)["message"]


def test_builtin_episode_cost_is_bounded_by_time_limit():
    factory = BuiltinEnvFactory("SafetyPointGoal2", {"max_episode_steps": 300}, "fast", None)
    with closing(factory.create_env(64, 1, [0])) as env:
        env.reset(seed=0)
        infos = [env.step(np.tile([1.0, 0.2], (64, 1)))[-1] for _ in range(300)]
    total, *components = np.array([[info[key] for info in infos] for key in env.cost_keys])
    assert np.sum(components, axis=0).max() > 1
    assert np.max(components) == total.max() == 1
    assert env.truncated.all() and factory.max_episode_cost == 300
    assert BuiltinEnvFactory("SafetyPointRun0", {}, "official", None).max_episode_cost == 500


@pytest.mark.parametrize(
    ("recent_costs", "verdict"),
    [
        ([15, 15], "met"),
        ([15, 28], "met"),  # Within the sampling error of 20 episodes.
        ([90, 20], "met"),  # The policy has since improved.
        ([15, 60], "borderline"),
        ([28] * 30, "borderline"),
    ],
)
def test_training_estimate_over_limit_withholds_met(recent_costs, verdict):
    costs = np.random.default_rng(0).exponential(15, 1000)
    assert summarize_costs(costs, CostLimit(25, 1, [[cost, 20] for cost in recent_costs]))["verdict"] == verdict
