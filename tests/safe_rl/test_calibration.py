"""Calibration: its schedule, the search on simulated episodes, and whole runs on envs with known optima."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import CUSTOM_ENV_RUN, call_command, compose_jobs, read_metrics, read_summary, run_expecting_success
from gymnasium.spaces import Box
from torch import nn

import cpid
from cpid.runs.run_directory import RunDirectory
from cpid.safe_rl.agent import Agent
from cpid.safe_rl.calibration import (
    ANCHOR,
    FALLBACK,
    LAST_ITERATE,
    AgentWeights,
    CalibrationPath,
    compute_margin,
    create_agent_at,
)
from cpid.safe_rl.config import ActionMode
from cpid.safe_rl.cost_estimator import EpisodeEstimate
from cpid.safe_rl.episodes import TEST, VALIDATION, Episodes, EpisodeTimeoutError
from cpid.safe_rl.evaluation import MAX_CALIBRATION_CANDIDATES, EvaluationBudget, PolicyEvaluator
from cpid.safe_rl.limits import CostLimit
from cpid.safe_rl.networks import Mlp
from cpid.safe_rl.normalizer import Normalizer
from cpid.safe_rl.policy import create_policy
from cpid.safe_rl.policy_search import MAX_POSITION, PolicySearch
from cpid.safe_rl.schedule import TrainingSchedule
from cpid.safe_rl.serialization import to_arrays
from cpid.safe_rl.traced_network import TracedNetwork, trace_network
from cpid.safe_rl.trainer import DeepRlTrainer
from scripts.benchmarks import verdicts

CALIBRATED_RUN = (*CUSTOM_ENV_RUN[:-1], "algo.calibrate=true", "total_steps=2400")
STEP_BUDGET = 4_000_000


def create_agent(position=0.0):
    """Its log σ shows where on the path it is."""
    return Agent(Normalizer(1), create_policy(nn.Linear, 1, Box(-1, 1), position), None)


def get_position(agent):
    return agent.policy.log_std.item()


VERTICES = {position: AgentWeights.copy_from(create_agent(position)) for position in (FALLBACK, ANCHOR, LAST_ITERATE)}


@dataclass
class PathSource:
    """`sampled` and `mean` have the return and then each cost, at the fallback, the anchor and the last iterate."""

    sampled: list
    mean: list | None = None
    cost_std: float = 1.0
    endless_mean_stage: object = None
    step_count: int = 0
    batches: list = field(default_factory=list)
    has_time_limit = False

    def round_down(self, episode_count):
        return episode_count

    def run_batch(self, candidate, count, stage, max_length):
        position, is_mean = get_position(candidate.agent), candidate.mode is ActionMode.DETERMINISTIC
        self.batches.append((stage, position))
        if is_mean and stage is self.endless_mean_stage:
            raise EpisodeTimeoutError(0)
        rng, self.step_count = np.random.default_rng(len(self.batches)), self.step_count + 1000 * count
        mean_return, *costs = (
            np.interp(position, list(VERTICES), row)
            + max(position - 1, 0) * (row[2] - row[1])
            + min(position + 1, 0) * (row[1] - row[0])
            for row in (is_mean and self.mean) or self.sampled
        )
        costs = {name: rng.normal(cost, self.cost_std, count) for name, cost in zip(["", "b"], costs, strict=False)}
        return Episodes(np.full(count, mean_return), costs, np.full(count, 1000), 1000 * count)


def deliver_policy(source, mode=None, test_count=None, recent_estimates=()):
    limits = {name: CostLimit(25, 1, list(recent_estimates)) for name in ["", "b"][: len(source.sampled) - 1]}
    evaluator = PolicyEvaluator(source, limits, None, EvaluationBudget(STEP_BUDGET, 1000, test_count, True, True))
    result = PolicySearch(evaluator, VERTICES, create_agent(), mode).deliver_policy()
    assert get_position(result.agent) == pytest.approx(result.summary["calibration_position"])
    assert [stage for stage, _ in source.batches].count(VALIDATION) <= MAX_CALIBRATION_CANDIDATES
    assert result.summary["evaluation_steps"] <= STEP_BUDGET
    return result.summary


def test_search_interpolates_to_just_under_the_limit():
    summary = deliver_policy(source := PathSource([(5, 10, 20), (5, 18, 30)]))
    assert (summary["verdict"], summary["action_mode"]) == ("met", "deterministic")
    assert 23.5 < summary["cost"] < 25
    assert (summary["last_iterate_return"], summary["last_iterate_cost"]) == pytest.approx((20, 30), abs=0.3)
    assert [stage for stage, _ in source.batches].count(TEST) == 1
    assert FALLBACK not in [position for _, position in source.batches]


def test_search_extrapolates_to_just_under_the_limit():
    summary = deliver_policy(PathSource([(5, 10, 20), (5, 15, 19)]))
    assert summary["verdict"] == "met"
    assert summary["calibration_position"] > 2
    assert 23.5 < summary["cost"] < 25


def test_search_interpolates_back_if_only_the_last_iterate_passes():
    summary = deliver_policy(PathSource([(5, 20, 10), (5, 30, 18)]))
    assert summary["verdict"] == "met"
    assert 23.5 < summary["cost"] < 25


def test_search_follows_a_better_fallback_if_the_run_ends_far_under_the_limit():
    summary = deliver_policy(PathSource([(15, 10, 10), (20, 14, 14)]))
    assert summary["verdict"] == "met"
    assert summary["calibration_position"] < FALLBACK
    assert 23.5 < summary["cost"] < 25


@pytest.mark.parametrize(("training_cost", "is_extrapolated"), [(11.0, True), (23.0, False)])
def test_search_extrapolates_only_if_validation_reproduces_training(training_cost, is_extrapolated):
    summary = deliver_policy(PathSource([(5, 10, 20), (5, 8, 10)]), recent_estimates=[[training_cost, 100.0]] * 5)
    assert (summary["calibration_position"] > LAST_ITERATE) == is_extrapolated


def test_search_does_not_extrapolate_without_a_gain():
    deliver_policy(source := PathSource([(5, 20, 20), (5, 8, 9)]))
    assert max(position for _, position in source.batches) == LAST_ITERATE


def test_search_stops_when_the_budget_is_spent():
    source, budget = PathSource([(5, 10, 20), (5, 1, 2)], cost_std=0), EvaluationBudget(5000, 1000, None, True, True)
    evaluator = PolicyEvaluator(source, {"": CostLimit(25, 1, [])}, 25, budget)
    PolicySearch(evaluator, VERTICES, create_agent(), None).deliver_policy()
    assert {position for _, position in source.batches} == {ANCHOR, LAST_ITERATE}


def test_noisier_costs_leave_a_wider_margin():
    summary = deliver_policy(PathSource([(5, 10, 20), (5, 18, 30)], cost_std=15))
    assert summary["verdict"] == "met"
    assert 19 < summary["cost"] < 23.5


def test_search_stops_at_the_first_of_several_limits():
    summary = deliver_policy(PathSource([(5, 10, 20), (5, 18, 26), (5, 10, 50)]))
    assert summary["verdict"] == "met"
    assert 23 < summary["cost_b"] < 25


@pytest.mark.parametrize(
    ("source", "position", "mode"),
    [
        (PathSource([(5, 10, 20), (5, 8, 9)]), MAX_POSITION, "deterministic"),
        (PathSource([(5, 20, 10), (5, 8, 9)]), ANCHOR, "deterministic"),
        (PathSource([(5, 10, 20), (5, 18, 30)], [(5, 10, 20), (0, 0, 0)]), MAX_POSITION, "deterministic"),
        (PathSource([(5, 10, 20), (5, 8, 9)], [(5, 10, 20), (40, 40, 40)]), MAX_POSITION, "stochastic"),
        (PathSource([(5, 10, 20), (5, 8, 9)], [(5, 10, 15), (5, 8, 9)]), MAX_POSITION, "stochastic"),
        (PathSource([(5, 10, 20), (5, 8, 9)], endless_mean_stage=VALIDATION), MAX_POSITION, "stochastic"),
        (PathSource([(5, 10, 20), (5, 8, 9)], endless_mean_stage=TEST), LAST_ITERATE, "stochastic"),
    ],
    ids=["slack", "relaxing_loses", "safer_mean", "costly_mean", "worse_mean", "endless_mean", "endless_in_test"],
)
def test_search_selects_the_highest_return_that_passes(source, position, mode):
    summary = deliver_policy(source)
    assert (summary["calibration_position"], summary["action_mode"], summary["verdict"]) == (position, mode, "met")


@pytest.mark.parametrize("mode", ActionMode)
def test_search_keeps_a_fixed_action_mode(mode):
    summary = deliver_policy(PathSource([(5, 10, 20), (5, 18, 30)], [(5, 10, 20), (5, 19, 35)]), mode)
    assert (summary["action_mode"], summary["verdict"]) == (mode, "met")


def test_infeasible_anchor_is_replaced_by_an_earlier_policy():
    summary = deliver_policy(PathSource([(5, 10, 20), (15, 30, 40)]))
    assert summary["verdict"] == "met"
    assert FALLBACK < summary["calibration_position"] < ANCHOR
    assert "an earlier one is saved" in summary["message"]


def test_safest_candidate_is_saved_if_none_passes():
    summary = deliver_policy(PathSource([(5, 10, 20), (40, 30, 50)]))
    assert (summary["calibration_position"], summary["verdict"]) == (ANCHOR, "not met")
    assert "the safest is saved" in summary["message"]


def test_small_test_does_not_discard_the_trained_policy():
    summary = deliver_policy(PathSource([(0, 10, 20), (0, 18, 30)]), test_count=10)
    assert (summary["calibration_position"], summary["verdict"]) == (ANCHOR, "borderline")


@pytest.mark.parametrize(("last_cost", "verdict"), [(30, "met"), (19, "borderline")])
def test_training_vetoes_only_if_the_last_iterate_is_not_reproduced(last_cost, verdict):
    summary = deliver_policy(PathSource([(5, 10, 20), (5, 18, last_cost)]), recent_estimates=[[30.0, 100.0]] * 5)
    assert summary["verdict"] == verdict


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Normal, standard deviation 5", "Log-normal, σ = 1.5", "0/1, limit 0.3"])
def test_search_does_not_raise_the_error_rate(name):
    """Every candidate is just over the limit, so the search selects on noise alone."""
    summaries = verdicts.simulate_summaries(verdicts.SCENARIOS[name], verdicts.JUST_OVER, 1000, is_calibrating=True)
    assert verdicts.compute_met_rate(summaries) <= 0.025


def test_interpolation_covers_the_normalizer():
    start, end = create_agent(0.0), create_agent(1.0)
    end.normalizer.update(np.array([[2.0], [6.0]]))
    agent = create_agent_at(
        0.25, {ANCHOR: AgentWeights.copy_from(start), LAST_ITERATE: AgentWeights.copy_from(end)}, end
    )
    assert (get_position(agent), agent.normalizer.mean[0], agent.normalizer.variance[0]) == (0.25, 1, 1.75)
    assert get_position(end) == 1
    assert AgentWeights.copy_from(start).interpolate_to(AgentWeights.copy_from(end), -3).normalizer["variance"] == 1


@pytest.mark.parametrize(
    ("totals", "expected_index"),
    [
        ([(1, 5), (20, 5), (90, 30), (90, 30)], 1),
        ([(1, 90), (2, 40), (3, 300)], 1),
        ([(1, 5), (2, 200), (90, 5)], 0),
    ],
    ids=["best_within_target", "safest", "one_low_estimate"],
)
def test_fallback_is_the_best_iterate_within_the_target(totals, expected_index):
    path, phase = CalibrationPath(), SimpleNamespace(is_relaxing=False)
    constraint = SimpleNamespace(limit=25, target=20)
    for index, values in enumerate(totals):
        path.record_iterate(
            create_agent(float(index)), phase, EpisodeEstimate(np.array(values, float), 10), [constraint]
        )
    assert path.fallback.policy["log_std"].item() == expected_index


def test_schedule_anneals_before_it_relaxes_within_total_steps():
    (settings,) = compose_jobs("algo.calibrate=true", "total_steps=1e6")
    schedule = TrainingSchedule(settings.algo, settings.total_steps, settings.num_envs)
    first, last_main, relaxing, last = map(schedule.get_phase, (0, 899_999, 900_000, 999_999))
    assert [phase.is_relaxing for phase in (first, last_main, relaxing, last)] == [False, False, True, True]
    scales = [phase.policy_learning_rate_scale for phase in (first, last_main, relaxing, last)]
    assert scales == pytest.approx([1, 0.2, 0.2, 0], abs=1e-4)
    assert (first.action_repeat, last_main.action_repeat, relaxing.action_repeat) == (4, 1, 1)
    assert (last_main.updates_normalizer, relaxing.updates_normalizer) == (True, False)


def test_targets_combine_with_the_margin_and_the_log_keeps_the_limit():
    (settings,) = compose_jobs(*CALIBRATED_RUN, "algo.margin=0.2", "algo.calibration_margin=0.25")
    trainer, targets, anchors = DeepRlTrainer(settings, 1), [], []
    while not trainer.done:
        (row,) = trainer.run_iteration()
        assert row["cost_limit"] == 3
        targets.append(row["cost_target"])
        anchors.append(trainer.calibration_path.anchor)
    assert targets == pytest.approx([3 * 0.8 * 0.75] * 27 + [3 * 0.8 * 0.9] * 3)
    assert anchors[26] is None
    assert anchors[27] is anchors[29] is not None


def compute_margin_of(costs, limit=25, test_count=5000):
    return compute_margin(CostLimit(limit, 1, []), np.asarray(costs, float), None, test_count)


def test_margin_grows_with_the_noise_and_shrinks_with_the_test():
    rng = np.random.default_rng(0)
    constant, noisy = np.full(500, 20.0), rng.exponential(20, 500)
    assert compute_margin_of(constant) == pytest.approx(0.13, abs=0.005)
    assert (
        compute_margin_of(constant) + 0.03 < compute_margin_of(noisy) < compute_margin_of(noisy, test_count=1000) - 0.05
    )
    assert compute_margin_of(1000 * noisy, limit=25_000) == pytest.approx(compute_margin_of(noisy))
    assert compute_margin_of(rng.random(500) < 0.001, limit=0.001) <= 0.6


def test_default_target_starts_low_and_stays_under_the_limit():
    targets = cpid.train("Gym", overrides=CALIBRATED_RUN[1:]).metrics["cost_target"]
    assert targets.iloc[0] == pytest.approx(0.4 * 3)
    assert 0.7 * 3 < targets.iloc[20] < 0.9 * 3
    assert targets.iloc[20] < targets.iloc[-1] < 3


@pytest.mark.parametrize(("relative_std", "count"), [(0.1, 100), (1.0, 400), (5.0, 480)])
def test_noisier_costs_get_more_validation_episodes(relative_std, count):
    assert EvaluationBudget(8_000_000, 1000, None, True, True, relative_std).validation_count == pytest.approx(
        count, abs=1
    )


@pytest.mark.parametrize(
    "algo", ["pid_lagrangian", "lagrangian", "trpo_pid", "trpo_lagrangian", "cpo", "focops", "cup", "p3o"]
)
def test_every_constrained_algo_calibrates_by_default(algo):
    assert compose_jobs(f"algo={algo}")[0].algo.calibrate


def test_paper_gains_do_not_calibrate():
    assert not compose_jobs("gains=paper")[0].algo.calibrate


def read_actions(path):
    return cpid.load_policy(path, sample=False)(np.eye(11)).tolist()


@pytest.mark.parametrize("stop_iteration", [20, 28])
def test_stopped_run_resumes_to_the_same_log_and_policy(stop_iteration, skip_run_plot, monkeypatch):
    def select_earliest(search):
        """So that the stopped run delivers another policy than the one from which training continues."""
        search._validate_position(FALLBACK, ActionMode.STOCHASTIC)
        return search.validations[-1], ""

    monkeypatch.setattr(PolicySearch, "_select_candidate", select_earliest)
    settings = *CALIBRATED_RUN[3:], "threads=1"
    run_expecting_success("env=SafetyHopperVelocity", *settings, "hydra.run.dir=whole")
    options = {"overrides": settings, "folder": "resumed"}
    cpid.train("SafetyHopperVelocity", callback=lambda row: row["iteration"] < stop_iteration, **options)
    assert read_summary("resumed")["steps"] == 80 * stop_iteration
    run_expecting_success("resume=resumed")
    assert read_metrics("resumed").equals(read_metrics("whole"))
    assert read_summary("resumed")["message"] == read_summary("whole")["message"]
    assert read_actions("resumed") == read_actions("whole")
    paths = [read_trainer_state(name)["calibration_path"] for name in ("resumed", "whole")]
    np.testing.assert_equal(*paths)


def read_trainer_state(directory):
    return RunDirectory(Path(directory)).read_checkpoint()["trainer"]


def test_extended_run_reaches_a_new_anchor(skip_run_plot):
    def read_anchor():
        return read_trainer_state("run")["calibration_path"]["anchor"]["policy"]["log_std"]

    run_expecting_success(*CALIBRATED_RUN, "hydra.run.dir=run")
    first_anchor = read_anchor()
    run_expecting_success("resume=run", "total_steps=4800")
    assert read_summary("run")["steps"] == 4800
    assert read_anchor() != first_anchor


@pytest.mark.slow
def test_saved_policy_is_the_one_of_the_verdict(skip_run_plot):
    """At a limit of 6 the best action is 0.2, which returns 2."""
    settings = "env=Gym", "env.id=known_envs:linear-v0", "cost_limit=6", "algo.calibrate=true", "total_steps=4e4"
    run_expecting_success(*settings, "algo.batch_size=256", "hydra.run.dir=run")
    summary = read_summary("run")
    assert (summary["verdict"], summary["action_mode"]) == ("met", "deterministic")
    assert summary["evaluation_steps"] <= summary["steps"] < 40_100
    policy = cpid.load_policy("run")
    mean_return = sum(policy(np.array([step / 300]))[0] for step in range(10))
    assert summary["return"] == pytest.approx(mean_return, abs=1e-4)
    assert 1 < mean_return < 2
    assert call_command("evaluate", "run").code == 0
    scores = json.loads(Path("run/evaluation.json").read_bytes())["mean"]
    assert (scores["verdict"], scores["cost_interval"]) == ("met", summary["cost_interval"])


def test_trace_reads_the_selected_weights_through_a_plain_list():
    traced, selected, inputs = Mlp(2, 1, [4]), Mlp(2, 1, [4]), torch.ones(3, 2)
    network = TracedNetwork(trace_network(traced, 2), to_arrays(selected))
    torch.testing.assert_close(network(inputs), selected(inputs))
