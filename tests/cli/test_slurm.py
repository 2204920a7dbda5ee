"""Sweeps on a fake Slurm. Its `sbatch` only enqueues a job, which the test then starts or removes."""

import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import yaml
from conftest import count_rows, run_expecting_success, start_process, wait_until

from cpid.cli import slurm
from cpid.runs.run_directory import RunDirectory

SWEEP = "-m", "hydra/launcher=slurm", "hydra.sweep.dir=sweep"
COMMANDS = {
    "sbatch": 'for script; do :; done; cp "$script" "$FAKE_SLURM/scripts/$$"; cp "$script" "$FAKE_SLURM/queue/$$"\n'
    'echo "Submitted batch job $$"',
    "squeue": 'ls "$FAKE_SLURM/queue"',
    "sacct": 'echo "JobID|State|NodeList"; for id in $(ls "$FAKE_SLURM/scripts"); do\n'
    '[ -e "$FAKE_SLURM/queue/$id" ] && echo "$id|RUNNING|node" || echo "$id|PREEMPTED|node"; done',
    "srun": 'while [ "$2" != -u ]; do shift; done; exec "$@"',
}


@pytest.fixture(autouse=True)
def install_fake_slurm(tmp_path, monkeypatch):
    for name in ("bin", "queue", "scripts"):
        (tmp_path / "slurm" / name).mkdir(parents=True)
    for name, script in COMMANDS.items():
        (path := tmp_path / "slurm/bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
    monkeypatch.setenv("FAKE_SLURM", str(tmp_path / "slurm"))
    monkeypatch.setenv("PATH", f"{tmp_path / 'slurm/bin'}{os.pathsep}{os.environ['PATH']}")


def wait_for_job_ids(count):
    """Return the queued ids, once submitit has stored the payload of `count` jobs."""
    wait_until(lambda: len(list(Path("sweep").rglob("*_submitted.pkl"))) == count)
    return sorted(path.name for path in Path("slurm/queue").iterdir())


def start_job(job_id):
    environment = os.environ | {"SLURM_JOB_ID": job_id}
    return subprocess.Popen(["bash", f"slurm/queue/{job_id}"], env=environment, start_new_session=True)


@pytest.mark.slow
def test_resume_submits_only_jobs_that_have_left_the_queue():
    process = start_process(*SWEEP, "algo=vi", "seed=0,1")
    queued_id, cancelled_id = wait_for_job_ids(2)
    process.send_signal(signal.SIGINT)
    assert "cpid-run resume=sweep" in process.communicate()[0]
    Path("slurm/queue", cancelled_id).unlink()
    process = start_process("resume=sweep")
    job_ids = wait_for_job_ids(3)
    assert len(job_ids) == 2 and queued_id in job_ids
    for job_id in job_ids:
        assert start_job(job_id).wait() == 0
        Path("slurm/queue", job_id).unlink()
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0 and "Results are in sweep" in output
    assert len(list(Path("slurm/scripts").iterdir())) == 3


@pytest.mark.slow
def test_preempted_job_is_marked_interrupted_and_sweep_ends():
    process = start_process(
        *SWEEP, "algo=pid_vi", "env=Garnet", "env.states=2e4", "kp=1", "tolerance=0", "max_iterations=1e7"
    )
    [job_id] = wait_for_job_ids(1)
    job, run_directory = start_job(job_id), RunDirectory(Path("sweep/run"))
    try:
        wait_until(lambda: count_rows(run_directory.path / "metrics.csv"))
        os.killpg(job.pid, signal.SIGTERM)
        wait_until(lambda: run_directory.read_status() == "interrupted", 30)
    finally:
        os.killpg(job.pid, signal.SIGKILL)
        job.wait()
        Path("slurm/queue", job_id).unlink()
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 1 and "interrupted: Cancelled or preempted" in errors


def test_run_jobs_skips_queued_jobs_and_does_not_wait_for_preempted_ones():
    queued, preempted = (RunDirectory(Path("sweep", name)) for name in ("queued", "preempted"))
    Path("sweep/.submitit/queued/1").mkdir(parents=True)
    Path("slurm/queue/1").touch()
    submitted, is_finished = [], threading.Event()

    def submit(run_directory):
        submitted.append(run_directory)
        Path("sweep/.submitit", run_directory.path.name, "2").mkdir(parents=True)
        Path("slurm/queue/1").unlink()
        is_finished.wait()  # submitit never returns for a job in the state PREEMPTED.

    slurm.run_jobs([queued, preempted], submit, "sweep/.submitit/%j", 256)
    is_finished.set()
    assert submitted == [preempted]


def test_default_memory_exceeds_peak_of_official_engine():
    assert (
        yaml.safe_load(run_expecting_success(*SWEEP, "--cfg", "hydra").out)["hydra"]["launcher"]["mem_gb"] >= 1.5 * 2.6
    )
