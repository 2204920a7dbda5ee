import sys
from contextlib import closing
from pathlib import Path

import platformdirs
import psutil
import pytest
from conftest import (
    call_command,
    count_rows,
    is_alive,
    run_expecting_error,
    run_expecting_success,
    start_process,
    wait_until,
)

from cpid.core.errors import RunFailure
from cpid.envs import make_vec
from cpid.runs.run_directory import RunDirectory
from scripts.benchmarks import parity

OFFICIAL = (
    "engine=official",
    "env=SafetyPointGoal0",
    "num_envs=1",
    "algo.batch_size=50",
    "algo.eval_episodes=1",
)


@pytest.mark.slow
def test_live_steps_match_and_worker_exit_raises():
    name = "SafetyPointGoal1"
    with closing(make_vec(name, engine="official")) as official:
        trace = parity.record_trace(name, official, seed=11, steps=300)
        errors = parity.replay_trace(name, trace)
        assert trace["reward"].max() > 0.9
        assert errors["first_observation"] < 1e-9
        assert errors["observation"][~errors["contact"]].max() < 1e-5
        assert not errors["costs"].any()
        assert official.single_observation_space == make_vec(name).single_observation_space

        launcher = psutil.Process(official.workers[0].process.pid)
        [launcher, *launcher.children()][-1].kill()
        with pytest.raises(RunFailure, match="worker of the official engine died"):
            official.step([[0.0, 0.0]])


@pytest.mark.slow
def test_workers_exit_with_killed_run_and_resume_resets_episodes():
    process = start_process(*OFFICIAL, "total_steps=1000", "hydra.run.dir=run")
    wait_until(lambda: count_rows(Path("run/metrics.csv")) >= 2 or process.poll() is not None, seconds=400)
    workers = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate()
    assert workers
    wait_until(lambda: not any(map(is_alive, workers)), seconds=30)
    assert "start afresh" in run_expecting_success("resume=run").err
    assert RunDirectory(Path("run")).read_summary()["steps"] == 1000


@pytest.mark.parametrize("task", [pytest.param(OFFICIAL, marks=pytest.mark.slow), ("env=SafetyDoggoGoal1",)])
def test_offline_download_reports_network_error(monkeypatch, tmp_path, task):
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / name)
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    result = call_command("run", *task)
    assert (result.code, "a network" in result.err, "resume=" in result.out) == (1, True, True)


@pytest.mark.parametrize(("python", "expected"), [("no-such-python", "cannot start"), (sys.executable, "3.10")])
def test_invalid_interpreter_is_rejected(python, expected):
    assert expected in run_expecting_error(*OFFICIAL, f"env.python={python}")
