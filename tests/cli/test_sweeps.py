import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest
from conftest import (
    CUSTOM_ENV_RUN,
    SHORT_RUN,
    call_command,
    count_rows,
    is_alive,
    read_files,
    read_metrics,
    read_summary,
    run_expecting_error,
    run_expecting_success,
    start_process,
    wait_until,
)

from cpid.runs.run_directory import RunDirectory

# Each of these jobs takes a few seconds, and logs rows throughout.
LONG_SWEEP = ("-m", "algo=pid_vi", "env=Garnet", "env.states=2e4", "kp=0.9,1", "tolerance=0", "max_iterations=1500")


@pytest.mark.slow
def test_sweep_directory_names_metrics_and_results_table():
    settings = (*SHORT_RUN, "total_steps=1500", "cost_limit=1e3")
    result = run_expecting_success("-m", *settings, "kp=0,0.1", "seed=0,1,1", "hydra.sweep.dir=swéep (1)")
    names = {path.name for path in Path("swéep (1)").glob("kp*")}
    assert names == {"kp=0_seed=0", "kp=0_seed=1", "kp=0.1_seed=0", "kp=0.1_seed=1"}
    run_expecting_success(*settings, "kp=0.1", "seed=1", "hydra.run.dir=single")
    assert read_metrics("single").equals(read_metrics("swéep (1)/kp=0.1_seed=1"))

    table = pd.read_csv("swéep (1)/results.csv")
    first, second = (RunDirectory(Path(f"swéep (1)/kp=0_seed={seed}")).read_summary()["return"] for seed in (0, 1))
    assert table[["kp", "seeds"]].to_numpy().tolist() == [[0, 2], [0.1, 2]]
    assert table["return"][0] == pytest.approx((first + second) / 2)
    assert table["return_ci95"][0] == pytest.approx(12.7062 * abs(first - second) / 2, rel=1e-4)
    assert table["best"].sum() == 1
    assert result.out.splitlines()[-1] == "Results are in swéep (1)"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-m kp=0.1,-1", "kp=-1: must be greater than or equal to 0"),
        ("-m algo=pid_lagrangian,lagrangian kp=0.1", "has only ki"),
        ("kp=0,0.1", "start a sweep with -m"),
        ("-m kp=0,1 hydra.run.dir=x", "hydra.sweep.dir names the output directory"),
        ("-m kp=0,1 hydra.launcher.n_job=1", "Could not override 'hydra.launcher.n_job'"),
        ("-m seed=range(1000000000)", "100,000 jobs"),
        ("-m seed=range(0,3,0)", "a step of 0"),
        ("-m seed=0,1 hydra/launcher=slurm", "no Slurm"),
        ("-m experiment=gain_gird", "did you mean experiment=gain_grid?"),
    ],
)
def test_every_job_is_validated_before_any_starts(arguments, expected, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert expected in run_expecting_error(*arguments.split())
    assert not list(Path().iterdir())


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_signal_kills_all_workers_and_resume_runs_unfinished_jobs(signal_number):
    process = start_process(*LONG_SWEEP, "hydra.sweep.dir=sweep", "hydra.launcher.n_jobs=1")
    wait_until(lambda: count_rows(Path("sweep/kp=1/metrics.csv")) > 50)
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal_number)
    out, err = process.communicate()
    wait_until(lambda: not any(map(is_alive, descendants)), seconds=20)
    if signal_number == signal.SIGINT:
        assert (process.returncode, RunDirectory(Path("sweep/kp=1")).read_status()) == (130, "interrupted")
        assert "cpid-run resume=sweep" in out
        assert "Traceback" not in err
    modification_time = Path("sweep/kp=0.9/metrics.csv").stat().st_mtime_ns
    run_expecting_success("resume=sweep")
    run_expecting_success(*LONG_SWEEP[1:], "kp=1", "hydra.run.dir=single")
    assert read_metrics("single").equals(read_metrics("sweep/kp=1"))
    assert Path("sweep/kp=0.9/metrics.csv").stat().st_mtime_ns == modification_time


@pytest.mark.slow
def test_killed_job_is_marked_failed_and_others_finish():
    process = start_process(*LONG_SWEEP, "hydra.sweep.dir=sweep")
    wait_until(lambda: count_rows(Path("sweep/kp=0.9/metrics.csv")) > 50)
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if any("kp=0.9/metrics" in file.path for file in child.open_files()):
                child.kill()
    _, err = process.communicate()
    assert process.returncode == 1
    assert "kp=0.9 failed: Its process was killed" in err
    assert RunDirectory(Path("sweep/kp=1")).read_status() == "finished"


@pytest.mark.slow
def test_submitit_local_launcher_with_diverging_job():
    launcher = ("hydra/launcher=submitit_local", "hydra.sweep.dir=sweep")
    assert call_command("run", "-m", "algo=pid_vi", "kp=1,3", *launcher).code == 0
    assert [RunDirectory(Path(f"sweep/kp={kp}")).read_status() for kp in (1, 3)] == ["finished", "diverged"]
    assert list(Path("sweep/.submitit").glob("*/*result.pkl"))


@pytest.mark.slow
def test_concurrent_identical_runs_get_unique_directories():
    processes = [start_process("algo=vi", "max_iterations=1") for _ in range(4)]
    assert len({process.communicate()[0].splitlines()[-1] for process in processes}) == 4
    assert [RunDirectory(path).read_status() for path in Path("outputs").iterdir()] == ["finished"] * 4


@pytest.mark.slow
def test_system_exit_fails_one_job_and_leaks_no_shared_memory():
    shutil.copy(Path(__file__).parents[1] / "known_envs.py", ".")
    exit_overrides = "env.id=known_envs:system_exit-v0", "env.kwargs.at=5,99", "hydra.launcher.n_jobs=2"
    process = start_process("-m", *CUSTOM_ENV_RUN, *exit_overrides, "hydra.sweep.dir=sweep")
    descendants = set()
    while process.poll() is None:
        with suppress(psutil.Error):
            descendants |= {child.pid for child in psutil.Process(process.pid).children(recursive=True)}
        time.sleep(0.1)
    assert "called sys.exit(3)" in process.communicate()[1]
    assert [RunDirectory(Path(f"sweep/env.kwargs.at={at}")).read_status() for at in (5, 99)] == ["failed", "finished"]
    wait_until(lambda: not [pid for pid in descendants if list(Path("/dev/shm").glob(f"*[-_]{pid}[-_]*"))], seconds=20)


def test_sweep_adds_only_missing_jobs(run_sweeps_in_process):
    run_expecting_success("-m", "algo=vi", "env=Garnet", "seed=0,1", "hydra.sweep.dir=sweep")
    before = read_files("sweep/seed=0") | read_files("sweep/seed=1")
    run_expecting_success(
        "-m", "algo=vi", "env=Garnet", "seed=range(3)", "discount=0.99,0.9", "threads=1", "hydra.sweep.dir=sweep"
    )
    assert read_files("sweep/seed=0") | read_files("sweep/seed=1") == before
    assert pd.read_csv("sweep/results.csv")[["discount", "seeds"]].to_numpy().tolist() == [[0.9, 3], [0.99, 3]]
    assert len(list(Path("sweep").glob("*/config.yaml"))) == 6


@pytest.mark.slow
def test_feasibility_uses_each_seeds_cost_limit(run_sweeps_in_process):
    run_expecting_success(
        "-m", "algo=pid_lagrangian", "env=Garnet", "seed=0,1,2,3", "max_iterations=400", "hydra.sweep.dir=sweep"
    )
    assert [read_summary(f"sweep/seed={seed}")["verdict"] for seed in range(4)] == ["met"] * 4
    assert pd.read_csv("sweep/results.csv")["feasible"].tolist() == [True]


def test_non_ascii_paths_in_sweep(run_sweeps_in_process):
    for name, reward in (("a", 1), ("ä", 2)):
        Path(f"{name}.csv").write_text(f"state,action,next_state,probability,reward\n0,0,0,1,{reward}\n")
    result = run_expecting_success("-m", "algo=vi", "env=MdpFile", "env.path=a.csv,ä.csv", "hydra.sweep.dir=sweep")
    assert pd.read_csv("sweep/results.csv")["env.path"].tolist() == ["a.csv", "ä.csv"]
    assert str(Path.cwd()) not in result.out
