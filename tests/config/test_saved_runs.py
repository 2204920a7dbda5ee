"""Repeating a saved run with `--config-name config`, and the initial value of λ."""

from pathlib import Path

import pytest
import yaml
from conftest import run_expecting_error, run_expecting_success

MULTIPLIER, NETWORK = (
    "multiplier._target_=custom_components.MovingAverageMultiplier",
    "network._target_=custom_components.GatedNetwork",
)


def show_config(arguments):
    return yaml.safe_load(run_expecting_success(*arguments.split(), "--show").out)


def save_config(arguments):
    """Write the config that a run with `arguments` stores, and return the arguments that repeat it."""
    Path("saved").mkdir()
    kind = "planning" if "vi" in show_config(arguments)["algo"]["name"] else "sampled" if "_td" in arguments else "deep"
    Path("saved/config.yaml").write_text(
        f"format: 6\nkind: {kind}\n" + run_expecting_success(*arguments.split(), "--show").out
    )
    return "--config-dir saved --config-name config"


def get_lambda_terms(arguments):
    algo = show_config(arguments)["algo"]
    return algo["initial_lambda"], algo["head_start"]


def test_explicit_initial_lambda_removes_family_head_start():
    assert get_lambda_terms("") == (0, 1)
    assert get_lambda_terms("algo.initial_lambda=0.5") == (0.5, 0)
    assert get_lambda_terms("algo=cup algo.initial_lambda=0") == (0, 0)
    assert get_lambda_terms("algo.initial_lambda=0.5 algo.head_start=2") == (0.5, 2)


@pytest.mark.parametrize(
    ("name", "text", "arguments", "expected"),
    [
        ("experiment/custom", "# @package _global_\nalgo: {initial_lambda: 0.5}", "experiment=custom", (0.5, 0)),
        ("gains/custom", "ki: 0.1\nalgo: {initial_lambda: 0.5}", "gains=custom", (0.5, 0)),
        ("primary", "algo: {initial_lambda: 0.5}", "-cn primary", (0.5, 0)),
        ("primary", "algo: {head_start: 2}", "-cn primary algo.initial_lambda=0.5", (0.5, 2)),
    ],
)
def test_initial_lambda_from_custom_file(name, text, arguments, expected):
    (path := Path("custom", f"{name}.yaml")).parent.mkdir(parents=True)
    path.write_text(text)
    assert get_lambda_terms(f"-cd custom {arguments}") == expected


def test_saved_run_keeps_head_start_unless_initial_lambda_is_overridden():
    repeat = save_config("algo.initial_lambda=0.25 algo.head_start=1")
    assert get_lambda_terms(repeat) == get_lambda_terms(f"{repeat} algo=trpo_pid") == (0.25, 1)
    assert get_lambda_terms(f"{repeat} algo.initial_lambda=0.5") == (0.5, 0)


@pytest.mark.parametrize(
    ("saved", "overrides", "equivalent"),
    [
        ("", "algo=cpo", ""),
        ("", "algo.name=cup", "algo=cup"),
        ("algo=cpo", "algo=pid_lagrangian", ""),
        ("", "env=SafetyHopperVelocity", ""),
        ("", "engine=official", ""),
        ("num_envs=16", "engine=official", "num_envs=16"),
        ("gains=paper", "gains=pid", ""),
        ("kp=0.5 ki=0.01", "algo=trpo_pid", "kp=0.5 ki=0.01"),
        ("kp=0.5 ki=0.01", "algo=lagrangian", "ki=0.01"),
        ("kp=0.5", "algo=pid_vi env=ChainWalk", ""),
        (f"env=SafetyDoggoGoal1 {MULTIPLIER} {NETWORK}", "multiplier=null network=null", "env=SafetyDoggoGoal1"),
        ("algo.d_delay=3 algo.activation=tanh algo.clip=0.1", f"{MULTIPLIER} {NETWORK}", "algo.clip=0.1"),
        ("algo.action_repeat=2 engine=official", "env=Gym env.id=CartPole-v1", ""),
        ("algo=pid_td discount=0.9", "algo=pid_q_learning", "discount=0.9"),
        ("algo=pid_vi kp=1.2 env.states=7", "algo=vi", "env.states=7"),
    ],
)
def test_new_selection_takes_its_own_defaults(saved, overrides, equivalent):
    assert show_config(f"{save_config(saved)} {overrides}") == show_config(f"{equivalent} {overrides}")


@pytest.mark.parametrize("overrides", ["algo=cpo", "env=SafetyAntGoal1", "gains=paper", "engine=official"])
def test_saved_changes_carry_over_to_new_selection(overrides):
    changes = "seed=7 cost_limit=10 total_steps=5e4 algo.batch_size=4096 algo.reward_scale=2 algo.advantages=raw"
    assert show_config(f"{save_config(changes)} {overrides}") == show_config(f"{changes} {overrides}")


def test_saved_cost_limit_is_never_dropped():
    repeat = save_config("env=SafetyPointGoal2 cost_limit={hazards:10,vases_contact:5}")
    assert "takes only one constraint" in run_expecting_error(*repeat.split(), "algo=cpo", "--show")
