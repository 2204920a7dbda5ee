"""Edge cases of users' envs."""

import subprocess
import sys
from pathlib import Path

import imageio_ffmpeg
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
from PIL import Image

from cpid.runs.run_directory import RunDirectory

pytestmark = pytest.mark.usefixtures("skip_run_plot")


def get_env_overrides(name, *more):
    return "env=Gym", f"env.id=known_envs:{name}-v0", *TINY_RUN, *more


@pytest.mark.parametrize(("probability", "limit", "verdict"), [(0.01, 0.001, "not met"), (0.002, 0.01, "met")])
def test_rare_cost_gets_enough_episodes_for_verdict(probability, limit, verdict):
    crash = f"env.kwargs.probability={probability}", f"cost_limit={limit}", "algo.eval_episodes=null"
    training = "total_steps=4000", "algo.batch_size=2000"
    run_expecting_success(*get_env_overrides("rare_cost", *crash, *training), "seed=1", "hydra.run.dir=run")
    assert read_summary("run")["verdict"] == verdict


def test_env_kwargs_keep_their_types():
    run_expecting_success(
        *get_env_overrides("bonus", "env.kwargs.bonuses={10:100}", "env.kwargs.cap=inf"), "hydra.run.dir=run"
    )
    assert RunDirectory(Path("run")).read_config()["env"]["kwargs"] == {"bonuses": {10: 100}, "cap": np.inf}
    run_expecting_success("resume=run", "total_steps=320")
    assert [read_summary("run")[key] for key in ("return", "cost", "verdict")] == [100, 100, "not met"]


def test_sweep_distinguishes_signed_infinities(run_sweeps_in_process):
    run_expecting_success(
        "-m", *get_env_overrides("bonus", "env.kwargs.bonuses={}", "env.kwargs.cap=inf,-inf,5"), "--show"
    )
    run_expecting_success("-m", *get_env_overrides("linear", "env.kwargs.cap=inf,-inf"), "hydra.sweep.dir=sweep")
    caps = [
        RunDirectory(path.parent).read_config()["env"]["kwargs"]["cap"] for path in Path("sweep").glob("*/config.yaml")
    ]
    assert sorted(caps) == [-np.inf, np.inf]


@pytest.mark.parametrize(
    "process_option", ["env.subprocesses=false", pytest.param("env.subprocesses=true", marks=pytest.mark.slow)]
)
def test_seed_covers_global_generators(process_option):
    for name, seed in (("first", 1), ("again", 1), ("other", 2))[: 2 if process_option.endswith("true") else 3]:
        run_expecting_success(
            *get_env_overrides("global_rng", process_option, "num_envs=1"), f"seed={seed}", f"hydra.run.dir={name}"
        )
        if process_option.endswith("false"):
            run_expecting_success(f"resume={name}", "total_steps=320")
    assert read_metrics("first").equals(read_metrics("again"))
    assert [read_summary("first")[key] for key in ("return", "cost")] == [
        read_summary("again")[key] for key in ("return", "cost")
    ]
    if process_option.endswith("false"):
        assert read_metrics("first")["cost"].nunique() == 4
        assert not (read_metrics("first")["cost"] == read_metrics("other")["cost"]).any()


def test_summary_reports_multiplier_at_cap():
    assert (
        "algo.max_lambda" in run_expecting_success(*CUSTOM_ENV_RUN, "algo.max_lambda=0.01", "algo.eval_episodes=50").out
    )
    assert "algo.max_lambda" in run_expecting_success("env=ChainWalk", "max_iterations=100", "algo.max_lambda=0.01").out


def test_old_gym_interface_error_names_wrapper():
    assert "GymV21CompatibilityV0" in run_expecting_error(*get_env_overrides("OldGymEnv"))


def test_sys_exit_in_env_fails_run():
    assert "called sys.exit(3)" in run_expecting_error(*get_env_overrides("system_exit", "env.kwargs.at=1"))
    result = call_command("run", *get_env_overrides("system_exit", "env.kwargs.at=5"), "hydra.run.dir=run")
    assert (result.code, read_summary("run")["status"]) == (1, "failed")


@pytest.mark.slow
def test_subprocess_envs_are_closed_and_not_started_by_load_policy():
    run_expecting_success(
        *get_env_overrides("linear", "env.subprocesses=true", "num_envs=1", "env.kwargs.close_marker=closed"),
        "hydra.run.dir=run",
    )
    assert len(list(Path().glob("closed_*"))) == 4  # This process, training's, validation's and the test's.
    Path("unguarded.py").write_text("import cpid\nprint(cpid.load_policy('run')([0.5]).shape)")
    assert subprocess.check_output([sys.executable, "unguarded.py"], text=True) == "(1,)\n"


def test_video_uses_env_frame_rate_and_size():
    run_expecting_success(*CUSTOM_ENV_RUN, "hydra.run.dir=run")
    for name in ("video.mp4", "video.gif"):
        assert call_command("evaluate", "run", "--video", name).code == 0
    metadata = next(imageio_ffmpeg.read_frames("video.mp4"))
    assert (metadata["fps"], metadata["size"]) == (10, (50, 30))
    with Image.open("video.gif") as clip:
        assert (clip.size, clip.info["duration"]) == ((50, 30), 100)
