import logging
import os
import random
import signal
import sys
from functools import partial
from pathlib import Path

import gymnasium
import hydra
import numpy as np
import optuna
import pytest
import torch
from conftest import (
    CUSTOM_ENV_RUN,
    SHORT_RUN,
    TINY_RUN,
    read_metrics,
    read_summary,
    run_expecting_error,
    run_expecting_success,
)
from custom_components import MovingAverageMultiplier
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from known_envs import ScriptedEnv, make_linear_env, step_global_rng

import cpid
from examples.optuna_search import run_search

pytestmark = pytest.mark.usefixtures("skip_run_plot")


def get_metrics(result):
    return result.metrics.drop(columns="seconds")


@pytest.mark.parametrize(
    ("env", "algo", "overrides"),
    [
        ("SafetyHopperVelocity", "pid_lagrangian", (*SHORT_RUN, "total_steps=1500")),
        ("Garnet", "pid_vi", ("task=evaluation",)),
    ],
)
def test_train_matches_command_and_has_no_output(env, algo, overrides, capsys):
    result = cpid.train(env, algo, overrides=overrides, kp=np.float64(0.9), seed=np.int64(3))
    assert (result.folder, list(Path().iterdir()), capsys.readouterr().out) == (None, [], "")
    run_expecting_success(f"env={env}", f"algo={algo}", *overrides, "kp=0.9", "seed=3", "hydra.run.dir=run")
    assert get_metrics(result).equals(read_metrics("run"))
    assert result.summary["message"] == read_summary("run")["message"]


def test_train_preserves_global_state_inside_hydra_app():
    def get_global_state():
        rng_states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()  # noqa: NPY002
        process = (
            list(sys.path),
            dict(os.environ),
            Path.cwd(),
            signal.getsignal(signal.SIGINT),
            list(logging.root.handlers),
        )
        return rng_states, process, torch.get_num_threads(), torch.is_grad_enabled(), 1e-320 * 2

    Path("app.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(Path.cwd()), version_base=None):
        before = get_global_state()
        first, repeated = (cpid.train(lambda: ScriptedEnv(step_global_rng), overrides=TINY_RUN) for _ in range(2))
        assert get_global_state() == before
        assert hydra.compose("app").answer == 42
    assert get_metrics(first).equals(get_metrics(repeated))


def test_callback_stops_run_and_run_resumes():
    logged_rows = []
    train = partial(cpid.train, "SafetyHopperVelocity", overrides=(*SHORT_RUN, "total_steps=2048"))
    stopped = train(callback=lambda row: logged_rows.append(row) or row["iteration"] < 2, folder="run")
    assert [row["steps"] for row in logged_rows] == stopped.metrics["steps"].tolist() == [512, 1024]
    assert stopped.summary["status"] == "stopped" and "return" in stopped.summary
    assert get_metrics(train(folder="run")).equals(get_metrics(train()))
    with pytest.raises(ValueError, match="holds a run with seed=0, not 1"):
        train(folder="run", seed=1)


def test_python_object_run_resumes_only_through_train():
    train = partial(
        cpid.train,
        make_linear_env,
        overrides=TINY_RUN[:-1],
        multiplier=lambda limit: MovingAverageMultiplier(limit),
        folder="run",
    )
    train(total_steps=160)
    assert "only through cpid.train" in run_expecting_error("resume=run", "total_steps=240")
    result = train(total_steps=240)
    assert result.metrics["steps"].tolist() == [80, 160, 240]
    assert cpid.load_policy("run", seed=0)([0.01]) == result.policy([0.01])


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrapped", [False, True])
def test_vector_env_episode_totals_in_each_autoreset_mode(mode, wrapped):
    def make_env():
        envs = SyncVectorEnv(
            [lambda: ScriptedEnv(lambda env, _: (env.episode_step, 0.5, env.episode_step == 5))] * 3,
            autoreset_mode=mode,
        )
        return gymnasium.wrappers.vector.RecordEpisodeStatistics(envs) if wrapped else envs

    result = cpid.train(make_env, overrides=TINY_RUN)
    assert result.metrics[["return", "cost", "episode_length"]].to_numpy() == pytest.approx(
        np.tile([15, 2.5, 5], (3, 1))
    )
    assert (result.summary["return"], result.summary["cost"]) == (15, 2.5)


def test_vector_env_with_mixed_cost_dtypes():
    def make_env():
        return SyncVectorEnv([lambda cost=cost: ScriptedEnv(lambda *_: (0, cost, True)) for cost in (0, 0.5)])

    assert cpid.train(make_env, overrides=TINY_RUN).summary["cost"] == 0.25


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"env": make_linear_env()}, "must be a function that makes one"),
        ({"env": lambda: 3}, "must return a Gymnasium env"),
        ({"kpp": 1}, "did you mean kp"),
        ({"overrides": ["seed=0,1"]}, "makes one run"),
        ({"logger": "tensorboard"}, "add folder="),
        ({"multiplier": lambda limit: object()}, "no method update"),
        ({"multiplier": MovingAverageMultiplier, "kp": 1}, "kp is a setting of the PID rule"),
    ],
)
def test_invalid_arguments_raise_value_error(arguments, expected):
    with pytest.raises(ValueError, match=expected):
        cpid.train(**{"env": make_linear_env} | arguments)


@pytest.mark.filterwarnings("ignore:Fixed parameter")
@pytest.mark.slow
def test_optuna_example_prunes_and_survives_divergence():
    good, bad = {"kp": 0.2, "ki": 0.01, "learning_rate": 0.01}, {"kp": 0.001, "ki": 1e-4, "learning_rate": 1e-4}
    first_trials = [good | {"learning_rate": 1e30}, good, good, bad]
    study = run_search("Gym", 4, 2400, [*CUSTOM_ENV_RUN[1:-1], "cost_limit=10"], first_trials)
    states = optuna.trial.TrialState
    assert [trial.state for trial in study.trials] == [states.FAIL, states.COMPLETE, states.COMPLETE, states.PRUNED]
