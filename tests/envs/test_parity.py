"""The fast engine against recordings of the official one. docs/environments.md lists the known differences."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cpid.envs import catalog
from scripts.benchmarks import parity

TRACES = Path(__file__).parent / "traces"
PARITY_TABLE = Path(__file__).parents[2] / "docs" / "parity.csv"
QUICK_TASKS = ("SafetyPointGoal1", "SafetyPointGoal2", "SafetyPointButton1", "SafetyHopperVelocity")


@cache
def get_step_errors(name):
    return parity.replay_trace(name, dict(np.load(TRACES / f"{name}.npz")))


@pytest.mark.parametrize("name", catalog.FAST)
def test_single_steps_match_official_trace(name):
    errors = get_step_errors(name)
    has_contact = errors["contact"]
    assert errors["first_observation"] < 1e-8
    assert not errors["costs"].any()
    for key in ("observation", "reward"):
        assert np.median(errors[key]) < 1e-8
        # These two traces have outliers among the steps not flagged as contact. The quantile test bounds them.
        if name not in ("SafetyCarButton0", "SafetyCarButton1"):
            assert errors[key][~has_contact].max(initial=0) < 1e-7
    if has_contact.any():
        assert np.median(errors["observation"][has_contact]) < 1e-8
        assert errors["reward"][has_contact].max() < 5e-3


@pytest.mark.parametrize("robot", catalog.ROBOTS)
def test_high_quantiles_of_step_errors_are_bounded(robot):
    task_errors = [get_step_errors(name) for name, task in catalog.NAVIGATION.items() if task.robot == robot]
    has_contact, observation, reward = (
        np.concatenate([errors[key] for errors in task_errors]) for key in ("contact", "observation", "reward")
    )
    assert has_contact.sum() >= 25
    assert np.quantile(observation[~has_contact], 0.95) < 1e-8
    # An accelerometer is discontinuous where a contact begins or ends, so a few observation errors are large.
    assert np.quantile(observation[has_contact], 0.75) < 1e-8
    assert np.quantile(observation[has_contact], 0.95) < 5e-2
    assert np.quantile(reward[has_contact], 0.95) < 1e-5


@pytest.mark.parametrize(
    "name", [name if name in QUICK_TASKS else pytest.param(name, marks=pytest.mark.slow) for name in catalog.FAST]
)
def test_episode_means_match_official_means(name):
    official = pd.read_csv(PARITY_TABLE, index_col="task").loc[name]
    episodes = parity.run_scripted_episodes(name, 32, seed=500)
    for metric, samples in zip(("return", "cost"), episodes.T, strict=False):
        std, official_error = samples.std(ddof=1), official[f"official_{metric}_se"]
        max_z_score = 3
        if name not in QUICK_TASKS:
            # Six official episodes can miss a rare cost and show no variance. The z-score allows for 124 comparisons.
            official_error, max_z_score = max(official_error, std / np.sqrt(official["official_episodes"])), 4
        standard_error = np.hypot(std / np.sqrt(len(samples)), official_error)
        assert abs(samples.mean() - official[f"official_{metric}"]) <= max_z_score * standard_error
