"""Users' multiplier rules, update rules and networks, and exported policies."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import (
    CUSTOM_ENV_RUN,
    SHORT_RUN,
    TINY_RUN,
    call_command,
    read_metrics,
    read_summary,
    run_expecting_error,
    run_expecting_success,
)
from custom_components import StatelessMultiplier
from gymnasium.wrappers import TransformObservation
from known_envs import make_linear_env
from onnx.reference import ReferenceEvaluator

import cpid
from cpid.safe_rl.networks import Mlp
from cpid.safe_rl.updates.ppo import Ppo

pytestmark = pytest.mark.usefixtures("run_sweeps_in_process")
CUSTOM_NETWORK = (
    *(text for text in CUSTOM_ENV_RUN if "hidden" not in text),
    "network._target_=custom_components.GatedNetwork",
)


def test_builtin_components_use_only_public_interfaces():
    common = {
        "overrides": [*TINY_RUN[:2], *TINY_RUN[3:], "algo.scale_gains=false", "algo.max_integral_error=null"],
        "cost_limit": 3,
    }
    builtin = cpid.train(make_linear_env, kp=0.2, ki=0.1, **common)
    pid = lambda limit: cpid.PIDMultiplier(0.2, 0.1, 0, limit)  # noqa: E731
    custom = cpid.train(make_linear_env, multiplier=pid, update=Ppo, network=Mlp, **common)
    assert custom.metrics.drop(columns="seconds").equals(builtin.metrics.drop(columns="seconds"))
    assert custom.policy([0.01]) == pytest.approx(builtin.policy([0.01]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("component", "term"),
    [
        ("multiplier._target_=examples.augmented.Augmented multiplier.rho=0.5 multiplier.rate=0.1", "dual"),
        ("multiplier._target_=examples.nu_pi.NuPi multiplier.kp=0.5 multiplier.ki=0.1", "average_error"),
        ("update._target_=examples.kl_penalty.KlPenalty kp=0.3 ki=0.02", "penalty"),
    ],
)
def test_examples_reach_constrained_optimum(component, term):
    overrides = (
        "cost_limit=6",
        "total_steps=48000",
        "algo.calibrate=false",
        "algo.batch_size=200",
        "algo.learning_rate=0.005",
        "algo.eval_episodes=200",
    )
    run_expecting_success(*CUSTOM_ENV_RUN, *overrides, *component.split(), "hydra.run.dir=run")
    assert read_metrics("run")["cost"][-30:].mean() == pytest.approx(6, abs=0.3)
    assert read_metrics("run")[term].nunique() > 10


def test_weight_receives_predicted_cost_at_each_gradient_step():
    predicted_costs = []

    def make_constant_observation_env():
        return TransformObservation(make_linear_env(), np.zeros_like, None)

    class RecordingRule(StatelessMultiplier):
        def weight(self, predicted_cost):
            predicted_costs.append(predicted_cost)
            return 0.0

    overrides = "algo.batch_size=2000", "algo.minibatch_size=400", "algo.learning_rate=0.01", "algo.prediction_gain=1"
    rows = cpid.train(
        make_constant_observation_env,
        multiplier=RecordingRule,
        overrides=[*TINY_RUN, *overrides, "total_steps=6000", "algo.gae_lambda=0", "algo.calibrate=false"],
    ).metrics
    # The third batch is the first that the first update's policy collects.
    assert predicted_costs[0] == pytest.approx(rows["cost"][0], abs=1e-3)
    assert predicted_costs[15] - predicted_costs[0] == pytest.approx(rows["cost"][2] - rows["cost"][0], rel=0.4)


def test_custom_rule_resumes_exactly_and_logs_late_terms():
    train = lambda **more: cpid.train(  # noqa: E731
        "SafetyHopperVelocity",
        overrides=[
            *SHORT_RUN,
            "algo.batch_size=32",
            "total_steps=640",
            "multiplier._target_=custom_components.MovingAverageMultiplier",
        ],
        **more,
    )
    uninterrupted = train(folder="uninterrupted").metrics
    train(folder="interrupted", callback=lambda row: row["iteration"] < 15)
    run_expecting_success("resume=interrupted")
    assert read_metrics("interrupted").equals(read_metrics("uninterrupted"))
    assert uninterrupted["window_mean"].isna().tolist() == uninterrupted["cost"].isna().tolist()
    assert 0 < uninterrupted["cost"].isna().sum() < 14


def test_stateless_rule_is_rejected_on_resume():
    run_expecting_success(
        *CUSTOM_ENV_RUN, "multiplier._target_=custom_components.StatelessMultiplier", "hydra.run.dir=run"
    )
    assert "multiplier custom_components.StatelessMultiplier has no state_dict" in run_expecting_error(
        "resume=run", "total_steps=480"
    )
    assert read_summary("run")["status"] == "finished"


def test_custom_rule_works_on_finite_mdp():
    result = cpid.train(
        "ChainWalk", multiplier={"_target_": "examples.nu_pi.NuPi", "kp": 0.05, "ki": 0.01}, max_iterations=400
    )
    assert result.summary["lambda"] == pytest.approx(result.summary["optimal_lambda"], rel=0.02)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("multiplier._target_=custom_components.Absent", "cannot import"),
        ("multiplier._target_=custom_components.StatelessMultiplier multiplier.gian=1", "gian"),
        ("multiplier.gain=1", "needs _target_"),
        ("multiplier._target_=custom_components.StatelessMultiplier multiplier.gain=-1", "at least 0"),
        ("update._target_=builtins.dict", "update builtins.dict"),
        ("network._target_=custom_components.GatedNetwork", "algo.hidden_sizes does not reach"),
    ],
)
def test_invalid_component_is_rejected(arguments, expected):
    assert expected in run_expecting_error(*CUSTOM_ENV_RUN, *arguments.split())


@pytest.mark.slow
def test_plotting_labels_custom_rule_without_importing_it(monkeypatch):
    run_expecting_success(
        "-m",
        *CUSTOM_ENV_RUN,
        "multiplier._target_=custom_components.StatelessMultiplier",
        "multiplier.gain=1,10",
        "label='=Mine $1'",
        "hydra.sweep.dir=s",
    )
    run_expecting_success("-m", *CUSTOM_ENV_RUN, "hydra.sweep.dir=s")
    for module in ("custom_components", "known_envs"):
        monkeypatch.setitem(sys.modules, module, None)
    assert call_command("plot", "s").code == 0
    assert set(cpid.load("s")["setting"]) == {"=Mine $1, gain = 1", "=Mine $1, gain = 10", "pid_lagrangian"}
    assert pd.read_csv("s/figures/results.csv")["label"].dropna().tolist() == ["'=Mine $1"] * 2


@pytest.mark.parametrize(
    "settings",
    [
        CUSTOM_NETWORK,
        (*TINY_RUN, "env=Gym", "env.id=CartPole-v1", "algo=ppo"),
        (*TINY_RUN, "env=Gym", "env.id=Pendulum-v1", "algo=ppo", "algo.learning_rate=1"),
    ],
)
def test_onnx_model_matches_policy_without_user_code(settings, monkeypatch):
    run_expecting_success(*settings, "hydra.run.dir=run")
    for module in ("custom_components", "known_envs"):
        monkeypatch.setitem(sys.modules, module, None)
    result = call_command("evaluate", "run", "--export", "out/policy.onnx", "--action-mode", "deterministic")
    assert result.code == 0, result.err
    model = ReferenceEvaluator("out/policy.onnx")
    size = model.proto_.graph.input[0].type.tensor_type.shape.dim[1].dim_value
    observations = (np.random.default_rng(0).normal(size=(50, size)) * np.logspace(-2, 2, 50)[:, None]).astype(
        np.float32
    )
    assert model.run(None, {"observation": observations})[0] == pytest.approx(
        cpid.load_policy("run", sample=False)(observations), abs=1e-4
    )


def test_init_loads_networks_from_run_or_snapshot():
    run_expecting_success(
        *CUSTOM_ENV_RUN,
        "algo=ppo",
        "algo.learning_rate=0.05",
        "total_steps=800",
        "snapshot_every=300",
        "hydra.run.dir=first",
    )
    assert sorted(path.name for path in Path("first/snapshots").iterdir()) == ["320.npz", "640.npz"]
    assert "after 320 steps" in call_command("evaluate", "first/snapshots/320.npz").out
    assert "320.npz, 640.npz" in run_expecting_error("first/snapshots/300", command="evaluate")
    frozen_overrides = [text for text in CUSTOM_ENV_RUN if "hidden" not in text] + [
        "algo.learning_rate=1e-12",
        "algo.normaliser_share=1e-9",
    ]
    for name, source in (("second", "first"), ("third", "first/snapshots/320.npz")):
        run_expecting_success(*frozen_overrides, f"init={source}", f"hydra.run.dir={name}")
        action, source_action = (cpid.load_policy(path, sample=False)([0.02]) for path in (name, source))
        assert action == pytest.approx(source_action, abs=0.05)
    assert read_metrics("second")["return"][0] > 5 and read_metrics("second")["steps"][0] == 80
    assert "does not fit" in run_expecting_error(*frozen_overrides, "init=first", "env.id=Pendulum-v1", "algo=ppo")
    shutil.rmtree("first")
    run_expecting_success("resume=second", "total_steps=320")
