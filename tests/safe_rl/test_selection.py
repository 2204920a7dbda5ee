"""The choice of the action mode and of the number of episodes, on simulated episodes."""

import math
from dataclasses import dataclass, field

import numpy as np
import pytest

from cpid.safe_rl.config import ActionMode
from cpid.safe_rl.episodes import TEST, VALIDATION, Episodes, EpisodeTimeoutError
from cpid.safe_rl.evaluation import EvaluationBudget, PolicyEvaluator
from cpid.safe_rl.limits import CostLimit

DETERMINISTIC, STOCHASTIC = ActionMode.DETERMINISTIC, ActionMode.STOCHASTIC
LIMITS = {"": CostLimit(25, 1, [])}


@dataclass
class Behavior:
    """Means of normal distributions. `test_cost` and `test_length` replace theirs in the test."""

    cost: float | dict[str, float]
    mean_return: float = 100
    cost_std: float = 2
    length: float = 1000
    test_cost: float | None = None
    test_length: float | None = None


@dataclass
class ScriptedSource:
    sampled: Behavior
    mean: Behavior
    has_time_limit: bool = True
    step_count: int = 0
    batches: list = field(default_factory=list)
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def round_down(self, episode_count):
        return episode_count

    def run_batch(self, candidate, count, stage, max_length):
        behavior = self.mean if candidate.mode is DETERMINISTIC else self.sampled
        length = (stage is TEST and behavior.test_length) or behavior.length
        cost = (stage is TEST and behavior.test_cost) or behavior.cost
        self.batches.append((stage, candidate.mode, count))
        self.step_count += count * min(length, max_length)
        if length > max_length:
            raise EpisodeTimeoutError(count * max_length)
        means = cost if isinstance(cost, dict) else {"": cost}
        costs = {name: self.rng.normal(mean, behavior.cost_std, count) for name, mean in means.items()}
        return Episodes(self.rng.normal(behavior.mean_return, 1, count), costs, np.full(count, length), count * length)


def evaluate_source(source, limits=LIMITS, steps=1_000_000, episode_count=None, mode=None, is_constrained=True):
    evaluator = PolicyEvaluator(source, limits, None, EvaluationBudget(steps, source.sampled.length, episode_count))
    return evaluator.evaluate_agent(None, mode, is_constrained)


@pytest.mark.parametrize(
    ("sampled", "mean", "mode", "verdict"),
    [
        pytest.param(Behavior(15), Behavior(15), DETERMINISTIC, "met", id="both safe"),
        pytest.param(Behavior(30), Behavior(5), DETERMINISTIC, "met", id="only mean safe"),
        pytest.param(Behavior(15), Behavior(35, 150), STOCHASTIC, "met", id="only sampled safe"),
        pytest.param(Behavior(15), Behavior(5, 99), DETERMINISTIC, "met", id="negligible loss"),
        pytest.param(Behavior(15), Behavior(5, 95), STOCHASTIC, "met", id="real loss"),
        pytest.param(Behavior(15, -100), Behavior(5, -101), DETERMINISTIC, "met", id="negative returns"),
        pytest.param(Behavior(30), Behavior(0, 0), STOCHASTIC, "not met", id="mean safe but useless"),
        pytest.param(Behavior(40), Behavior(30), DETERMINISTIC, "not met", id="neither safe, mean cheaper"),
        pytest.param(Behavior(40), Behavior(40), STOCHASTIC, "not met", id="neither safe, equal"),
        pytest.param(Behavior(15), Behavior(24.2), STOCHASTIC, "met", id="mean too near the limit to be met"),
    ],
)
def test_action_mode_selection(sampled, mean, mode, verdict):
    summary = evaluate_source(source := ScriptedSource(sampled, mean))
    assert (summary["action_mode"], summary["verdict"]) == (mode, verdict)
    expected = mean if mode is DETERMINISTIC else sampled
    assert (summary["return"], summary["cost"]) == pytest.approx((expected.mean_return, expected.cost), abs=0.6)
    assert f"episodes with {mode.label} actions" in summary["message"]
    assert [batch for batch in source.batches if batch[0] is TEST] == [(TEST, mode, summary["episodes"])]


def test_mean_action_must_be_safe_for_every_constraint():
    limits, sampled = dict.fromkeys("ab", CostLimit(25, 1, [])), Behavior({"a": 30, "b": 10})
    for cost, mode in ((20, DETERMINISTIC), (30, STOCHASTIC)):
        assert evaluate_source(ScriptedSource(sampled, Behavior({"a": 5, "b": cost})), limits)["action_mode"] == mode


@pytest.mark.parametrize(("mean_return", "mode"), [(100, DETERMINISTIC), (90, STOCHASTIC)])
@pytest.mark.parametrize("costs", [(5, 50), ({}, {})], ids=["cost reported", "no cost"])
def test_unconstrained_selection_uses_return_alone(costs, mean_return, mode):
    source = ScriptedSource(Behavior(costs[0]), Behavior(costs[1], mean_return))
    assert evaluate_source(source, is_constrained=False)["action_mode"] == mode


@pytest.mark.parametrize(("max_step_cost", "mode"), [(0, DETERMINISTIC), (1, STOCHASTIC)])
def test_few_episodes_without_crash_do_not_show_safety_if_training_crashed(max_step_cost, mode):
    source = ScriptedSource(Behavior(0, cost_std=0), Behavior(0, cost_std=0))
    assert evaluate_source(source, {"": CostLimit(0.02, max_step_cost, [])}, steps=100_000)["action_mode"] == mode


def test_verdict_uses_only_test_episodes():
    summary = evaluate_source(ScriptedSource(Behavior(15), Behavior(5, test_cost=40)))
    assert (summary["action_mode"], summary["verdict"], round(summary["cost"])) == (DETERMINISTIC, "not met", 40)


@pytest.mark.parametrize(("sampled_cost", "verdict"), [(40, "met"), (5, "borderline")])
def test_training_vetoes_mean_action_only_if_sampled_episodes_contradict_it(sampled_cost, verdict):
    summary = evaluate_source(ScriptedSource(Behavior(sampled_cost), Behavior(5)), {"": CostLimit(25, 1, [[40, 20]])})
    assert (summary["action_mode"], summary["verdict"]) == (DETERMINISTIC, verdict)


@pytest.mark.parametrize("mode", ActionMode)
def test_fixed_action_mode_is_delivered(mode):
    behaviors = Behavior(40, 0), Behavior(5)
    source = ScriptedSource(*(behaviors if mode is STOCHASTIC else behaviors[::-1]))
    summary = evaluate_source(source, mode=mode)
    assert (summary["action_mode"], summary["verdict"]) == (mode, "not met")


def test_fixed_sampling_and_episode_count_need_no_validation():
    evaluate_source(source := ScriptedSource(Behavior(5), Behavior(5)), episode_count=30, mode=STOCHASTIC)
    assert source.batches == [(TEST, STOCHASTIC, 30)]


@pytest.mark.parametrize("mean", [Behavior(5, length=math.inf), Behavior(5, length=10, test_length=math.inf)])
def test_mean_action_with_endless_episode_is_rejected(mean):
    summary = evaluate_source(ScriptedSource(Behavior(5, length=10), mean, has_time_limit=False))
    assert summary["action_mode"] == STOCHASTIC and "timed out" in summary["message"]


@pytest.mark.parametrize(("cost", "episodes"), [(5, 100), (19, 400), (25, 800), (50, 100)])
def test_validation_sizes_test_by_distance_from_limit(cost, episodes):
    summary = evaluate_source(source := ScriptedSource(Behavior(cost), Behavior(cost)))
    assert summary["episodes"] == episodes
    assert source.batches[:2] == [(VALIDATION, STOCHASTIC, 100), (VALIDATION, DETERMINISTIC, 100)]


@pytest.mark.parametrize(("steps", "expected_steps"), [(100, 56_000), (70_000, 70_000), (300_000, 300_000)])
def test_evaluation_stays_within_budget_above_minimum_episodes(steps, expected_steps):
    summary = evaluate_source(ScriptedSource(Behavior(25), Behavior(25)), steps=steps)
    assert summary["evaluation_steps"] == expected_steps
