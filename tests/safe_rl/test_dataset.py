"""Datasets of transitions, against the evaluation's episodes and against envs whose transitions are known."""

import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import CUSTOM_ENV_RUN, SHORT_RUN, TINY_RUN, call_command, run_expecting_error, run_expecting_success
from masked_envs import VECTORIZERS, CounterEnv

import cpid
from cpid.safe_rl import dataset as dataset_module
from cpid.safe_rl.dataset import open_dataset

pytestmark = pytest.mark.usefixtures("skip_run_plot")
DSRL_KEYS = {"observations", "next_observations", "actions", "rewards", "costs", "terminals", "timeouts"}


def load_matching_dataset(path, episodes):
    """Return the dataset, after asserting that its episodes are `episodes`, and that each is one trajectory."""
    with np.load(path) as archive:
        data = dict(archive)
    done = data["terminals"] | data["timeouts"]
    assert done[-1] and not (data["terminals"] & data["timeouts"]).any()
    starts = np.r_[0, np.flatnonzero(done)[:-1] + 1]
    np.testing.assert_array_equal(np.diff(np.r_[starts, len(done)]), episodes["length"])
    np.testing.assert_allclose(np.add.reduceat(data["rewards"], starts), episodes["return"], atol=1e-12)
    cost_sums = np.add.reduceat(data["costs"], starts).reshape(len(starts), -1)
    np.testing.assert_allclose(cost_sums, episodes.filter(regex="^cost"), atol=1e-12)
    np.testing.assert_array_equal(data["next_observations"][:-1][~done[:-1]], data["observations"][1:][~done[:-1]])
    return data


@pytest.mark.parametrize("kind", [None, *VECTORIZERS])
@pytest.mark.parametrize("block_bytes", [1, 700, 2**20])
def test_transitions_are_those_of_env_without_reset_steps(kind, block_bytes, monkeypatch):
    monkeypatch.setattr(dataset_module, "_BLOCK_BYTES", block_bytes)
    make_env = partial(VECTORIZERS[kind], CounterEnv) if kind else CounterEnv
    cpid.train(make_env, "ppo", overrides=TINY_RUN, folder="run")
    episodes = cpid.evaluate("run", make_env, episodes=23, dataset="data.npz").episodes
    data = load_matching_dataset("data.npz", episodes)
    assert episodes["length"].equals(episodes["cost"].astype(int))  # Each step costs 1.
    counters = data["observations"][:, 0]
    np.testing.assert_array_equal([data["next_observations"][:, 0], data["rewards"]], [counters + 1] * 2)
    np.testing.assert_array_equal([data["actions"] + 1, data["action_masks"].argmax(1)], [counters % 3] * 2)
    assert data["terminals"].any() and data["timeouts"].any()
    assert (data["rewards"][data["terminals"]] % 2 == 0).all() and (data["rewards"][data["timeouts"]] % 2 == 1).all()


@pytest.mark.parametrize("engine", ["fast", pytest.param("official", marks=pytest.mark.slow)])
def test_builtin_task_dataset_equals_evaluation(engine):
    settings = "env=SafetyHopperVelocity", "env.speed_limit=0.01", "env.max_episode_steps=40", "total_steps=512"
    run_expecting_success(*SHORT_RUN, *settings, "hydra.run.dir=run")
    options = "--engine", engine, "--episodes", 6, "--dataset", "data.npz", "--out", "report"
    assert call_command("evaluate", "run", *options).code == 0
    result = cpid.evaluate("run", episodes=6, overrides=[f"engine={engine}"])
    data = load_matching_dataset("data.npz", result.episodes)
    assert data.keys() == DSRL_KEYS and data["costs"].any()
    assert data["observations"].dtype == data["actions"].dtype == np.float32 and data["actions"].shape[1] == 3
    scores = pd.read_csv("report/scores.csv").iloc[0]
    assert all(scores[key] == result.summary[key] for key in ("return", "cost", "p90_cost", "verdict"))


def test_named_costs_have_a_column_each():
    overrides = "env.max_episode_steps=300", "env.hazards=20"
    options = {
        "episodes": 3,
        "cost_limit": {"vases_contact": 1, "hazards": 2},
        "overrides": overrides,
        "dataset": "data.npz",
    }
    data = load_matching_dataset("data.npz", cpid.evaluate(lambda _: [1, 0], "SafetyPointGoal2", **options).episodes)
    assert data["cost_names"].tolist() == ["vases_contact", "hazards"] and data["costs"].any()


def test_sweep_and_snapshots_are_concatenated_in_order_of_report(run_sweeps_in_process):
    run_expecting_success(*CUSTOM_ENV_RUN, "cost_limit=2,8", "snapshot_every=80", "-m", "hydra.sweep.dir=sweep")
    for path, column, expected_count in (("sweep", "run", 2), ("sweep/cost_limit=2/snapshots", "steps", 3)):
        options = "--dataset", "data.npz", "--episodes", 5, "--action-mode", "stochastic", "--out", "report"
        assert f"Wrote {expected_count * 50} transitions" in call_command("evaluate", path, *options).out
        episodes = pd.read_csv("report/episodes.csv")
        assert episodes[column].nunique() == expected_count and episodes["return"].nunique() > 5
        load_matching_dataset("data.npz", episodes)
    assert episodes["steps"].is_monotonic_increasing


def test_dataset_replaces_only_a_dataset():
    run_expecting_success(*CUSTOM_ENV_RUN, "hydra.run.dir=run")
    np.savez("mine.npz", weights=[1])
    for path, message in [
        ("run/checkpoint.npz", "keeps its policies"),
        ("run/snapshots/5.npz", "keeps its policies"),
        ("mine.npz", "is not a dataset"),
        ("data.hdf5", "must end in .npz"),
    ]:
        assert message in run_expecting_error("run", "--dataset", path, command="evaluate")


def test_policies_with_other_spaces_leave_no_file(run_sweeps_in_process):
    run_expecting_success(
        *CUSTOM_ENV_RUN, "env.id=known_envs:linear-v0,masked_envs:Counter-v0", "-m", "hydra.sweep.dir=all"
    )
    assert "same observations" in run_expecting_error("all", "--dataset", "out/data.npz", command="evaluate")
    assert not list(Path("out").iterdir())


def test_memory_does_not_grow_with_transitions(monkeypatch):
    monkeypatch.setattr(dataset_module, "_BLOCK_BYTES", 2**17)
    arrays = {"observations": np.zeros((20, 100)), "rewards": np.zeros(20)}

    def measure_peak_bytes(step_count):
        tracemalloc.start()
        with open_dataset(Path("data.npz")) as writer:
            for _ in range(step_count):
                writer.record_step(arrays, [""])
            writer.finish_batch(np.arange(20), np.full(20, step_count), np.full(20, step_count))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert measure_peak_bytes(100) * 1.2 > measure_peak_bytes(1000) < Path("data.npz").stat().st_size / 5
