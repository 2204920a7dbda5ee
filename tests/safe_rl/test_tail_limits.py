"""Limits on the tail of the episode cost: the measures, the surrogate, and what a run delivers."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from conftest import (
    CUSTOM_ENV_RUN,
    TINY_RUN,
    call_command,
    read_metrics,
    read_summary,
    run_expecting_error,
    run_expecting_success,
)
from gymnasium.spaces import Box
from known_envs import ScriptedEnv
from onnx.reference import ReferenceEvaluator
from scipy.stats import beta
from torch import nn

import cpid
from cpid import envs
from cpid.core.errors import UserError
from cpid.safe_rl.agent import Agent
from cpid.safe_rl.collector import Collector
from cpid.safe_rl.config import ActionMode
from cpid.safe_rl.episodes import Episodes
from cpid.safe_rl.limits import CostLimit
from cpid.safe_rl.normalizer import Normalizer
from cpid.safe_rl.policy import create_policy
from cpid.safe_rl.tail_cost import TailSurrogate
from cpid.safe_rl.verdict import summarize_episodes
from scripts.benchmarks import verdicts

CHANCE, CVAR = ("cost_measure=chance", "risk_level=0.05"), ("cost_measure=cvar", "risk_level=0.1")


def create_limit(measure, value=25.0, risk_level=0.1):
    return CostLimit(value, 1.0, [], measure, risk_level)


def summarize_costs(costs, limit):
    episodes = Episodes(np.ones(len(costs)), {"": costs}, np.ones(len(costs)), len(costs))
    return summarize_episodes(episodes, {"": limit}, 100.0, ActionMode.STOCHASTIC)


@pytest.mark.parametrize("seed", range(5))
def test_cvar_is_the_mean_of_the_worst_episodes(seed):
    costs = np.random.default_rng(seed).poisson(5, 200).astype(float)
    assert create_limit("cvar").compute_measure(costs) == pytest.approx(np.sort(costs)[-20:].mean())
    assert create_limit("cvar", risk_level=1 - 1e-12).compute_measure(costs) == pytest.approx(costs.mean())


def test_chance_verdict_is_clopper_and_pearsons_on_episodes_over_the_limit():
    summary = summarize_costs(np.r_[[26.0] * 10, [25.0] * 190], create_limit("chance"))
    assert (summary["violation_probability"], summary["verdict"]) == (0.05, "met")
    assert summary["violation_probability_interval"][1] == pytest.approx(beta.ppf(0.975, 11, 190))
    assert summary["cost"] > summary["cost_limit"] == 25
    assert "The limit of 0.1 on P(cost > 25) is met." in summary["message"]


@pytest.mark.parametrize("measure", ["chance", "cvar"])
def test_low_mean_does_not_meet_a_limit_on_the_tail(measure):
    costs = np.r_[[60.0] * 200, [0.0] * 800]
    assert summarize_costs(costs, CostLimit(25, 1, []))["verdict"] == "met"
    assert summarize_costs(costs, create_limit(measure))["verdict"] == "not met"


@pytest.mark.parametrize("name", [name for name, scenario in verdicts.SCENARIOS.items() if scenario.risk_level])
def test_tail_verdict_has_its_error_rate_and_power(name):
    def compute_met_rate(fraction, count):
        return verdicts.compute_met_rate(verdicts.simulate_summaries(verdicts.SCENARIOS[name], fraction, count))

    assert compute_met_rate(verdicts.JUST_OVER, 200) <= 0.04
    assert compute_met_rate(0.6, 30) > 0.9


@pytest.mark.parametrize("measure", ["chance", "cvar"])
@pytest.mark.parametrize("seed", range(5))
def test_surrogate_sums_to_the_potential_and_weighs_late_costs_more(measure, seed):
    rng = np.random.default_rng(seed)
    surrogate, costs = TailSurrogate(create_limit(measure), rng.exponential(10, 300)), rng.random(100)
    step_costs = surrogate.compute_step_costs(costs, costs.cumsum())
    assert step_costs.sum() == pytest.approx(surrogate.compute_potential(costs.sum()))
    weights = step_costs / costs
    assert (weights[0], weights[-1]) == pytest.approx((0.5, 1), abs=0.02)
    assert (np.diff(weights) > -1e-9).all()


@pytest.mark.parametrize(("measure", "value"), [("chance", 25.0), ("chance", 0.0), ("cvar", 25.0)])
def test_target_is_below_the_surrogate_just_where_the_tail_is_over_its_threshold(measure, value):
    rng, limit, sides = np.random.default_rng(0), create_limit(measure, value), set()
    for _ in range(200):
        costs = rng.gamma(rng.uniform(0.5, 20), 1, 333) * rng.uniform(0, 5) * (rng.random(333) < rng.random() ** 3)
        surrogate = TailSurrogate(limit, costs)
        sides.add(is_over := limit.compute_measure(costs) > limit.threshold)
        assert (surrogate.compute_target(limit.threshold) < surrogate.compute_potential(costs).mean()) == is_over
    assert sides == {False, True}


def test_chance_target_is_proportional_where_episodes_cost_the_same():
    """The probability is 1, although a tenth less cost would make it 0."""
    surrogate = TailSurrogate(create_limit("chance", 27.0), costs := np.full(100, 30.0))
    assert surrogate.compute_target(0.1) == pytest.approx(0.9 * surrogate.compute_potential(costs).mean())


def test_inputs_hold_the_episodes_accumulated_cost():
    env = envs.make_vec("SafetyHopperVelocity", 1, autoreset_mode="Disabled", max_episode_steps=5, speed_limit=1e-9)
    size = env.observations.shape[1]
    agent = Agent(Normalizer(size), create_policy(nn.Linear, size + 1, Box(-1, 1, (3,)), 0.0), None, np.array([4.0]))
    rollout = Collector(env, ["cost"], np.random.default_rng(0)).collect(agent, 40)
    costs = rollout.rewards_and_costs[:, 0, 1].reshape(8, 5)
    assert costs.any()
    np.testing.assert_array_equal(rollout.accumulated_costs.reshape(8, 5), costs.cumsum(1))
    np.testing.assert_allclose(rollout.inputs[:-1, 0, -1].reshape(8, 5), (costs.cumsum(1) - costs) / 2 - 1)
    assert (rollout.final_inputs[:, -1] == -1).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["cost_measure=cvar"], "add risk_level="),
        (["risk_level=0.1"], "add cost_measure=chance"),
        (["cost_measure=cvar", "risk_level=5"], "risk_level"),
        (["cost_measure=cvar", "risk_level=0"], "risk_level"),
        ([*CVAR, "algo.limit_changes=[[100,5]]"], "needs cost_measure=mean"),
    ],
)
def test_invalid_tail_settings_are_rejected(settings, message):
    assert message in run_expecting_error(*settings)


@pytest.mark.parametrize("algo", ["pid_lagrangian", "trpo_pid", "cpo", "focops", "cup", "p3o", "ppo"])
@pytest.mark.parametrize(("settings", "key"), [(CHANCE, "violation_probability"), (CVAR, "cost_cvar")])
def test_every_update_rule_trains_and_reports_under_a_tail_limit(algo, settings, key):
    result = cpid.train("Gym", algo, overrides=[*CUSTOM_ENV_RUN[1:], *settings])
    low, high = result.summary[f"{key}_interval"]
    assert low <= result.summary[key] <= high
    assert result.metrics[key].notna().all()
    assert result.policy.needs_cost == (algo != "ppo")


@pytest.mark.parametrize(("scale_gains", "p_gain", "i_gain"), [(True, 25 / 0.3, 25 / 0.3), (False, 1, 4)])
def test_gains_are_scaled_to_the_surrogates_target(scale_gains, p_gain, i_gain, monkeypatch):
    monkeypatch.setattr(TailSurrogate, "compute_target", lambda *_: 0.3)
    overrides = *CUSTOM_ENV_RUN[1:], *CVAR, f"algo.scale_gains={scale_gains}", "algo.max_integral_error=null"
    row = cpid.train("Gym", overrides=overrides, kp=1, ki=1).metrics.iloc[0]
    error = row["cost"] - row["cost_target"]
    assert 0 < error < row["cost"] - 0.3
    assert (row["p_term"], row["i_term"]) == pytest.approx((p_gain * error, i_gain * error))


def test_tail_limits_resume_exactly_with_several_constraints(skip_run_plot):
    settings = *TINY_RUN, *CVAR, "cost_limit={hazards:1,vases_contact:2}", "env.max_episode_steps=12", "threads=1"
    run_expecting_success("env=SafetyPointGoal2", *settings, "hydra.run.dir=whole")
    cpid.train("SafetyPointGoal2", overrides=settings, folder="resumed", callback=lambda row: row["iteration"] < 2)
    run_expecting_success("resume=resumed")
    assert read_metrics("resumed").equals(read_metrics("whole"))
    assert {"cost_cvar_hazards", "cost_cvar_vases_contact_interval"} <= read_summary("resumed").keys()
    policy = cpid.load_policy("whole")
    policy(np.zeros(60))
    policy(np.zeros(60), cost={"hazards": 1, "vases_contact": 0})
    with pytest.raises(UserError, match="keys hazards, vases_contact"):
        policy(np.zeros(60), cost=1.0)


def test_cost_names_may_resemble_other_columns():
    def make_env():
        return ScriptedEnv(lambda env, action: (action, {"zone": 1.0, "target_zone": 2.0}, True))

    metrics = cpid.train(make_env, overrides=TINY_RUN, cost_limit={"zone": 5, "target_zone": 5}).metrics
    assert metrics[["cost_zone", "cost_target_zone"]].iloc[-1].tolist() == [1, 2]
    with pytest.raises(UserError, match="rename cvar_zone"):
        cpid.train(make_env, overrides=[*TINY_RUN, *CVAR], cost_limit={"zone": 5, "cvar_zone": 5})


def test_loaded_policy_accumulates_its_cost_until_reset():
    policy = cpid.train("Gym", overrides=[*CUSTOM_ENV_RUN[1:], *CHANCE, "algo.action_mode=deterministic"]).policy
    observation = np.zeros(1)
    first, after_two_costs = policy(observation), [policy(observation, cost=1.0) for _ in range(2)][-1]
    with pytest.raises(UserError, match="cost=previous_step_cost"):
        policy(observation)
    for invalid in (np.nan, "high", [1, 2]):
        with pytest.raises(UserError, match="cost must be"):
            policy(observation, cost=invalid)
    policy.reset()
    assert policy(observation, cost=5.0) == first != after_two_costs
    assert policy(observation, cost=2.0) == after_two_costs
    policy.reset()
    policy(np.zeros((2, 1)))
    np.testing.assert_allclose(policy(np.zeros((2, 1)), cost=[0, 2]), [first, after_two_costs], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["deterministic", "stochastic"])
def test_export_evaluation_and_video_take_the_accumulated_cost(mode, skip_run_plot):
    run_expecting_success(*CUSTOM_ENV_RUN, *CVAR, f"algo.action_mode={mode}", "hydra.run.dir=run")
    result = call_command("evaluate", "run", "--export", "policy.onnx", "--video", "episode.gif")
    assert result.code == 0, result.err
    assert "limit on cost of the worst 10%" in result.out
    scores = json.loads(Path("run/evaluation.json").read_bytes())[ActionMode(mode).label]
    assert scores["cost_cvar"] == read_summary("run")["cost_cvar"]
    policy, observations, costs = cpid.load_policy("run", sample=False), np.zeros((3, 1), np.float32), [0, 1, 50]
    policy(observations)
    inputs = {"observation": observations, "accumulated_cost": np.array(costs, np.float32)[:, None]}
    (means,) = ReferenceEvaluator("policy.onnx").run(["mean" if mode == "stochastic" else "action"], inputs)
    np.testing.assert_allclose(means, policy(observations, cost=costs), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [CHANCE, CVAR])
def test_policy_stops_when_its_cost_nears_the_limit(settings):
    """Under either measure a policy can afford about 5.2 charges, or 7.5 if it observes its accumulated cost."""
    overrides = "env.id=known_envs:random_charge-v0", "cost_limit=9", "total_steps=2e5", *settings
    result, env = cpid.train("Gym", overrides=overrides), gymnasium.make("known_envs:random_charge-v0")
    totals = np.zeros((2000, 2))
    for seed, episode_totals in enumerate(totals):
        (observation, _), info, is_done = env.reset(seed=seed), {"cost": 0.0}, False
        result.policy.reset()
        while not is_done:
            observation, reward, is_done, _, info = env.step(result.policy(observation, cost=info["cost"]))
            episode_totals += reward, info["cost"]
    limit = CostLimit(9, 2, [], result.summary["cost_measure"], result.summary["risk_level"])
    assert result.summary["verdict"] == "met"
    assert limit.compute_measure(totals[:, 1]) <= limit.threshold
    assert totals[:, 0].mean() > 5.5
