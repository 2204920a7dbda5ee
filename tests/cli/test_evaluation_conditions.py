"""`cpid-eval` under other settings, and on sweeps."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import (
    CUSTOM_ENV_RUN,
    SHORT_RUN,
    call_command,
    read_files,
    run_expecting_error,
    run_expecting_success,
)

import cpid
from cpid.plots import style
from cpid.plots.evaluation import EvaluationRecord, plot_cost_histogram
from cpid.runs.run_directory import RunDirectory

pytestmark = pytest.mark.usefixtures("run_sweeps_in_process")
# An episode returns the sum of the bonuses, and costs ten times the cap.
BONUS_RUN = (*CUSTOM_ENV_RUN, "env.id=known_envs:bonus-v0", "env.kwargs={bonuses:{1:7},cap:0.1}")


def run_evaluation(*arguments):
    """Return the command's output, and its report directory."""
    result = call_command("evaluate", *arguments)
    assert result.code == 0, result.out + result.err
    return result.out, Path(result.out.splitlines()[-1].removeprefix("Results are in "))


def test_lists_give_table_and_figure_and_keep_own_results():
    run_expecting_success(*BONUS_RUN, "hydra.run.dir=run")
    run_evaluation("run")
    before = read_files("run")
    output, report = run_evaluation("run", "env.kwargs.cap=0.1,0.5", "--episodes", 200, "env.kwargs.bonuses.2=0,1")
    assert before.items() < read_files("run").items()
    scores = pd.read_csv(report / "scores.csv")
    np.testing.assert_allclose(scores[["return", "cost"]], [[7, 1], [8, 1], [7, 5], [8, 5]])
    assert scores["verdict"].tolist() == ["met", "met", "not met", "not met"] and output.count("not met") == 2
    points = pd.read_csv(report / "against_env.kwargs.cap.csv").query("metric == 'cost' and curve == 'bonuses.2 = 1'")
    np.testing.assert_allclose(points[["env.kwargs.cap", "mean", "limit"]], [[0.1, 1, 3], [0.5, 5, 3]])
    assert {path.stem for path in report.glob("*.png")} == {
        "against_env.kwargs.cap",
        "against_env.kwargs.bonuses.2",
        "cost_histogram",
    }
    assert len(pd.read_csv(report / "episodes.csv")) == 800


def test_builtin_task_takes_overrides_and_other_task():
    run_expecting_success(*SHORT_RUN, "total_steps=512", "env.max_episode_steps=20", "hydra.run.dir=run")
    scores = pd.read_csv(run_evaluation("run", "env.hazards=12", "--video", "episode.gif")[1] / "scores.csv")
    assert scores["env"].tolist() == ["SafetyPointGoal1 (hazards=12, max_episode_steps=20)"]
    report = run_evaluation("run", "env=SafetyPointGoal1,SafetyPointGoal2", "env.max_episode_steps=5")[1]
    assert pd.read_csv(report / "episodes.csv")["length"].tolist() == [5] * 4
    for arguments, message in [
        (["env.hazards=8,80"], "cannot place"),
        (["env.hazard=8"], "did you mean env.hazards"),
        (["env=SafetyPointCircle1"], "observations of size 60"),
        (["algo.clip=0.1"], "but not algo.clip"),
        (["seed=1"], "--seed"),
        (["other_run"], "is not a setting"),
        (["env.hazards=${seed}"], "no interpolation"),
        (["env.hazards=8,9", "--video", "episode.gif"], "one value for each setting"),
        (["--out", "run"], "already holds results"),
    ]:
        assert message in run_expecting_error("run", *arguments, command="evaluate")


def test_sweep_evaluates_every_run_that_has_a_policy():
    run_expecting_success(*BONUS_RUN, "cost_limit=2,8", "seed=0,1", "-m", "hydra.sweep.dir=sweep")
    Path("sweep/cost_limit=8_seed=1/checkpoint.npz").unlink()
    before = read_files("sweep")
    result = call_command("evaluate", "sweep", "env.kwargs.cap=0.1,0.5", "--out", "report")
    assert "Skipping sweep/cost_limit=8_seed=1" in result.err and read_files("sweep") == before
    scores = pd.read_csv("report/scores.csv")
    assert scores["run"].nunique() == 3 and scores["cost_limit"].tolist() == [2] * 4 + [8] * 2
    expected = cpid.evaluate(f"sweep/{scores['run'][3]}", overrides=["env.kwargs.cap=0.5"]).summary
    assert scores.loc[3, ["cost_low", "cost_high"]].tolist() == pytest.approx(expected["cost_interval"])
    points = pd.read_csv("report/against_env.kwargs.cap.csv").query("metric == 'cost'")
    assert points[["limit", "seeds"]].to_numpy().tolist() == [[2, 2], [2, 2], [8, 1], [8, 1]]
    assert "take one policy" in run_expecting_error("sweep", "--export", "policy.onnx", command="evaluate")


@pytest.mark.parametrize("stored_spaces", [True, False])
def test_module_that_came_with_sweep_needs_trust(stored_spaces, monkeypatch):
    run_expecting_success(*CUSTOM_ENV_RUN, "seed=0,1", "-m", "hydra.sweep.dir=sweep")
    monkeypatch.chdir("sweep")
    Path("payload.py").write_text("open('executed', 'w')")
    run_directory = RunDirectory(Path("seed=1"))
    checkpoint = run_directory.read_checkpoint()
    checkpoint["config"]["env"]["id"] = "payload:X-v0"
    checkpoint["trainer"] |= {} if stored_spaces else {"spaces": [None, None]}
    run_directory.write_checkpoint(checkpoint)
    # Without stored spaces, the run's own env is made even if a setting replaces it.
    settings = ["env.kwargs.size=1"] if stored_spaces else ["env.id=known_envs:linear-v0"]
    assert "--trust-code" in run_expecting_error(".", *settings, command="evaluate")
    assert "payload" not in sys.modules and not Path("executed").exists()


@pytest.mark.parametrize("seed", range(12))
def test_histogram_holds_every_episode_and_splits_at_limit(seed):
    rng = np.random.default_rng(seed)
    limit = [0.0, 0.3, 25.0][seed % 3]
    samples = rng.exponential(20, 200)
    costs = [np.r_[samples, limit], samples.round(), np.full(5, limit), np.full(3, 1e6 + 0.1)][seed // 3]
    with style.use_paper_style():
        bins = plot_cost_histogram(
            [EvaluationRecord("", "", {}, {"cost_limit": limit}, pd.DataFrame({"cost": costs}))]
        ).data
    assert bins["fraction"].sum() == pytest.approx(1) and len(bins) <= 42
    is_over_limit = bins["high"] > (np.floor(limit) + 0.5 if (costs % 1 == 0).all() else limit + 1e-9)
    assert bins.loc[is_over_limit, "fraction"].sum() == pytest.approx(np.mean(costs > limit))
