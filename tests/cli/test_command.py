import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from conftest import (
    CUSTOM_ENV_RUN,
    SHORT_RUN,
    call_command,
    count_rows,
    read_metrics,
    run_expecting_error,
    run_expecting_success,
    start_process,
    wait_until,
)

from cpid.core.files import lock_directory
from cpid.runs.run_directory import RunDirectory

CUSTOM_ENV_RUN = (*CUSTOM_ENV_RUN, "algo.batch_size=512")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("kpp=1", "did you mean kp?"),
        ("+kpp=1", "did you mean kp?"),
        ("algo.learning_rat=1", "did you mean algo.learning_rate?"),
        ("clip=0.1", "did you mean algo.clip?"),
        ("env=SafetyPointGaol1", "did you mean SafetyPointGoal1?"),
        ("algo=pid_lagrange", "did you mean algo=pid_lagrangian?"),
        ("gains=pdi", "unknown gains"),
        ("kp=-1", "kp=-1: must be greater than or equal to 0"),
        ("ki=nan", "ki=nan: must be a finite number"),
        ("kd=inf", "kd=inf: must be a finite number"),
        ("kp=true", "must be a number"),
        ("cost_limit=-5", "cost_limit=-5: must be greater than or equal to 0"),
        ("total_steps=0", "total_steps=0: must be greater than or equal to 1"),
        ("total_steps=1.5", "total_steps=1.5: must be a valid integer"),
        ("algo=lagrangian kp=0.1", "try algo=pid_lagrangian"),
        ("algo=ppo ki=0.1", "does not apply to algo=ppo"),
        ("algo=ppo gains=pi", "does not apply to algo=ppo"),
        ("algo.reward_scale=10", "algo.advantages=raw"),
        ("env.python=python3", "engine=official"),
        ("algo=vi env=SafetyPointGoal1", "try env=ChainWalk"),
        ("algo=vi kp=1.2", "algo=pid_vi"),
        ("algo=pid_vi total_steps=10", "does not apply"),
        ("algo=pid_vi gains=pi", "gains=pi does not apply to algo=pid_vi; try auto"),
        ("algo=pid_vi gains=auto kp=1", "chooses kp itself"),
        ("algo=pid_vi kp=1 algo.eta=0.1", "gains=adaptive"),
        ("algo=pid_vi discount=1", "with discount=1, state 0 has no finite value"),
        ("algo=pid_vi algo.policy=0", "task=evaluation"),
        ("algo=pid_vi task=evaluation algo.policy=7", "no action 7"),
        ("algo=pid_vi env.branching=2", "env=Garnet"),
        ("algo=pid_vi env=MdpFile", "needs env.path"),
        ("algo=pid_vi env=MdpFile env.path=absent.csv", "No such file or directory"),
        ("algo=pid_vi env=Gym env.id=CartPole-v1", "no transition table"),
        ("algo=pid_vi env=Garnet env.states=1e10", "GB of memory"),
        ("cost_limit={hazard:5}", "did you mean hazards?"),
        ("env=SafetyPointRun0 engine=fast", "try engine=official"),
        ("env=Gym env.id=CartPole-v1", "try algo=ppo"),
        ("env=Gym env.id=absent:Env-v0", "No module named 'absent'"),
        ("env.name=3", "unknown env 3"),
        ("env=SafetyCarRace1", "textures"),
        ("num_envs=1e9", "num_envs=1000000000.0: must be less than or equal to 1000000"),
        ("env=Gym env.id=CartPole-v1 cost_limit={limit:1}", "rename that cost"),
        ("algo.eval_episodes=1e10", "algo.eval_episodes=10000000000.0: must be less than or equal to 10000000"),
        ("device=gpu", "must be cpu, cuda"),
        ("device=cuda:99", "add device=cpu"),
        ("-m device=cuda:99 seed=0,1", "add device=cpu"),
        ("gains=auto", "gains=pi"),
        ("kp", "NAME=VALUE"),
        ("kp=${nothing}", "Interpolation key 'nothing' not found"),
        ("resume=nowhere", "not a run directory"),
    ],
)
def test_invalid_arguments_are_explained_before_any_write(arguments, expected):
    assert expected in run_expecting_error(*arguments.split())
    assert not list(Path().iterdir())


def test_gain_override_takes_precedence_over_gain_set():
    config = yaml.safe_load(
        run_expecting_success("kp=0.7", "gains=pi", "total_steps=1e7", "env=SafetyPointGoal2-v0", "--show").out
    )
    assert (config["kp"], config["kd"], config["total_steps"]) == (0.7, 0, 10_000_000)
    assert config["ki"] > 0
    assert config["env"]["name"] == "SafetyPointGoal2"


def test_run_directory_contents_and_output():
    result = run_expecting_success(
        *SHORT_RUN, "total_steps=1500", "algo.limit_changes=[[1e3,35]]", "env=SafetyHopperVelocity"
    )
    run_directory = RunDirectory(Path(result.out.splitlines()[-1].removeprefix("Results are in ")))
    summary, rows = run_directory.read_summary(), run_directory.read_metrics()
    assert (summary["format"], summary["status"], summary["cost_limit"]) == (6, "finished", 35)
    assert summary["return_interval"][0] < summary["return"] < summary["return_interval"][1]
    assert summary["cost_excess"] == pytest.approx((rows["cost"] - rows["cost_limit"]).clip(lower=0).sum())
    assert list(rows)[:11] == [
        *("iteration", "steps", "seconds", "return", "cost"),
        *("cost_target", "cost_limit", "lambda", "p_term", "i_term", "d_term"),
    ]
    assert rows["cost_limit"].tolist() == [25, 25, 35]
    assert (run_directory.path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "left" in result.err


@pytest.mark.usefixtures("skip_run_plot")
def test_metrics_are_deterministic_for_seed():
    for seed in (1, 1, 2):
        run_expecting_success(*SHORT_RUN, "total_steps=2000", f"seed={seed}")
    first, repeated, other_seed = (read_metrics(path) for path in sorted(Path("outputs").iterdir()))
    assert first.equals(repeated)
    assert not first.equals(other_seed)


@pytest.mark.usefixtures("skip_run_plot")
def test_used_locked_or_unwritable_directory_is_rejected():
    run_directory = "my résumé (1)"
    run_expecting_success(*CUSTOM_ENV_RUN, "total_steps=10", f"hydra.run.dir={run_directory}")
    before = Path(run_directory, "metrics.csv").read_bytes()
    assert "already holds a run" in run_expecting_error(f"hydra.run.dir={run_directory}")
    assert "Not a directory" in run_expecting_error(f"hydra.run.dir={run_directory}/metrics.csv/below")
    with lock_directory(Path(run_directory)):
        assert "another process" in run_expecting_error(f"resume={run_directory}", "total_steps=20")
    assert Path(run_directory, "metrics.csv").read_bytes() == before


DEEP_RUN = (*SHORT_RUN, "total_steps=2e4", "env=SafetyPointGoal2", "cost_limit=1", "gains=pid", "algo.balance=true")


@pytest.mark.parametrize(
    ("settings", "signal_number"),
    [
        (("env=Garnet", "max_iterations=1500"), signal.SIGINT),
        *(
            pytest.param(DEEP_RUN, signal.Signals[name], marks=pytest.mark.slow)
            for name in ("SIGINT", "SIGTERM", "SIGKILL")
        ),
    ],
)
def test_resume_after_signal_reproduces_metrics(settings, signal_number):
    run_expecting_success(*settings, "hydra.run.dir=uninterrupted")
    process = start_process(*settings, "hydra.run.dir=stopped")
    wait_until(lambda: count_rows(Path("stopped/metrics.csv")) >= 3)
    process.send_signal(signal_number)
    out, err = process.communicate()
    if signal_number != signal.SIGKILL:
        assert RunDirectory(Path("stopped")).read_summary()["status"] == "interrupted"
        assert "cpid-run resume=stopped" in out
        assert "Traceback" not in err
    shutil.move("stopped", "moved")
    run_expecting_success("resume=moved")
    pd.testing.assert_frame_equal(read_metrics("moved"), read_metrics("uninterrupted"), check_exact=True)
    assert (
        RunDirectory(Path("moved")).read_summary()["cost"] == RunDirectory(Path("uninterrupted")).read_summary()["cost"]
    )


@pytest.mark.usefixtures("skip_run_plot")
def test_resume_changes_only_length():
    run_expecting_success(*CUSTOM_ENV_RUN, "total_steps=1024", "hydra.run.dir=run")
    before = read_metrics("run")
    assert "cannot be less than the 1024" in run_expecting_error("resume=run", "total_steps=10")
    assert "kp cannot change" in run_expecting_error("resume=run", "kp=1")
    run_expecting_success("resume=run", "total_steps=2048")
    assert read_metrics("run")["steps"].tolist() == [512, 1024, 1536, 2048]
    assert read_metrics("run")[:2].equals(before)


@pytest.mark.usefixtures("skip_run_plot")
def test_gpu_run_resumes_and_evaluates_on_cpu():
    run_expecting_success(*CUSTOM_ENV_RUN, "total_steps=512", "hydra.run.dir=run")
    run_directory = RunDirectory(Path("run"))
    assert "is absent" in run_expecting_error("resume=run", "device=cuda:99")
    assert run_directory.read_config()["device"] == "cpu"
    run_directory.write_config(run_directory.read_config() | {"device": "cuda:99"})
    assert call_command("evaluate", "run").code == 0
    assert "add device=cpu" in run_expecting_error("resume=run", "total_steps=1024")
    run_expecting_success("resume=run", "total_steps=1024", "device=cpu")
    assert read_metrics("run")["steps"].tolist() == [512, 1024]


@pytest.mark.parametrize(
    ("file", "corrupt", "expected"),
    [
        ("checkpoint.npz", lambda content: content[:5000], "checkpoint.npz is damaged"),
        ("summary.json", lambda content: content.replace(b'"format": 6', b'"format": 9'), "upgrade cpid"),
        ("metrics.csv", lambda content: content[:-20], "fewer rows"),
    ],
)
@pytest.mark.usefixtures("skip_run_plot")
def test_corrupt_file_error_leaves_metrics_unchanged(file, corrupt, expected):
    run_expecting_success(*CUSTOM_ENV_RUN, "total_steps=1024", "hydra.run.dir=run")
    Path("run", file).write_bytes(corrupt(Path("run", file).read_bytes()))
    before = Path("run/metrics.csv").read_bytes()
    assert expected in run_expecting_error("resume=run", "total_steps=2048")
    assert Path("run/metrics.csv").read_bytes() == before


def test_import_loads_no_heavy_library():
    code = "import sys, cpid; cpid.envs; print({'torch', 'mujoco', 'hydra'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_cuda_initialization_error(monkeypatch):
    def raise_driver_error(*_, **__):
        raise RuntimeError("CUDA driver version is insufficient")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", raise_driver_error)
    assert "cannot start: CUDA driver" in run_expecting_error("device=cuda")
    assert not list(Path().iterdir())
