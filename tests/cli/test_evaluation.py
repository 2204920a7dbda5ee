import json
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from conftest import SHORT_RUN, call_command, run_expecting_error, run_expecting_success
from PIL import Image

import cpid
from cpid.runs.run_directory import RunDirectory


def test_evaluation_reproduces_summary_and_adds_other_action_mode():
    run_expecting_success(
        *SHORT_RUN, "total_steps=1024", "env=SafetyPointCircle2", "cost_limit={out_of_boundary:5}", "hydra.run.dir=run"
    )
    result = call_command("evaluate", "run", "--video", "clips/one.gif")
    scores, summary = json.loads(Path("run/evaluation.json").read_text()), RunDirectory(Path("run")).read_summary()
    saved, other = ("sampled", "mean") if summary["action_mode"] == "stochastic" else ("mean", "sampled")
    assert scores[saved]["return"] == summary["return"] != scores[other]["return"]
    assert "episodes with out_of_boundary cost over 5" in result.out
    with Image.open("clips/one.gif") as clip:
        assert clip.n_frames == 250

    policy, env = cpid.load_policy("run", sample=False), cpid.envs.make("SafetyPointCircle2")
    observation, _ = env.reset(seed=0)
    assert env.action_space.contains(policy(observation))
    assert policy(np.stack([observation] * 3))[2] == pytest.approx(policy(observation), abs=1e-6)
    assert not np.allclose(cpid.load_policy("run", sample=True, seed=0)(observation), policy(observation))


def test_velocity_task_records_mp4():
    run_expecting_success(*SHORT_RUN, "total_steps=1024", "env=SafetyHopperVelocity-v1", "hydra.run.dir=run")
    assert call_command("evaluate", "run", "--video", "hop.mp4").code == 0
    assert imageio_ffmpeg.count_frames_and_secs("hop.mp4")[0] > 1


def test_invalid_arguments_are_rejected():
    run_expecting_success("algo=vi", "hydra.run.dir=run")
    assert "solution.csv" in run_expecting_error("run", command="evaluate")
    assert ".gif or .mp4" in run_expecting_error("run", "--video", "clip.avi", command="evaluate")
    assert "--video and --export" in run_expecting_error("run", "--action-mode", "stochastic", command="evaluate")
    assert "not a run directory" in run_expecting_error("absent", command="evaluate")


def test_task_overrides_reach_training_evaluation_and_video(skip_run_plot):
    changed = "env.hazards=12", "env.max_episode_steps=20", "env.vases=1"
    result = run_expecting_success(*SHORT_RUN, "total_steps=512", *changed, "hydra.run.dir=run")
    name, folder = "SafetyPointGoal1 (hazards=12, max_episode_steps=20)", RunDirectory(Path("run"))
    assert name in result.out and folder.read_summary()["env"] == name
    assert folder.read_metrics()["episode_length"].tolist() == [20]
    assert name in call_command("plot", "run").out
    assert call_command("evaluate", "run", "--video", "short.gif").code == 0
    with Image.open("short.gif") as clip:
        assert clip.n_frames == 10
    assert "cannot place" in run_expecting_error("env.hazards=80")
    assert "has no setting speed_limit" in run_expecting_error("env.speed_limit=1")
