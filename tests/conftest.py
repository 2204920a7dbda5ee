"""Fixtures and helpers that run cpid's commands and read their outputs."""

import io
import signal
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
from compile_kernels import GROUPS

from cpid import api
from cpid.cli import sweeps
from cpid.config.compose import Composer
from cpid.config.overrides import parse_overrides
from cpid.config.session import Session
from cpid.runs.run_directory import RunDirectory


def pytest_sessionstart(session):
    """Compile each group of kernels in one process before xdist starts its workers, which would each compile all."""
    if session.config.getoption("numprocesses", None):
        command = [sys.executable, Path(__file__).with_name("compile_kernels.py")]
        # The exit codes are ignored, because the tests report any error in these kernels.
        for process in [subprocess.Popen([*command, group], stderr=subprocess.DEVNULL) for group in GROUPS]:
            process.wait()


@pytest.fixture(autouse=True)
def _change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def skip_run_plot(monkeypatch):
    """Skip each run's curves.png, which takes longer than a short run."""
    monkeypatch.setattr(api, "write_run_summary", lambda *_: None)


@pytest.fixture
def run_sweeps_in_process(monkeypatch, skip_run_plot):
    """Run a sweep's jobs serially without the launcher, which tests/cli/test_sweeps.py covers."""
    monkeypatch.setattr(
        sweeps, "_supervise_launcher", lambda _, pending, __: [api.execute_job(job, 1) for job in pending]
    )


def compose_jobs(*arguments):
    """Return the settings of each job that these overrides define."""
    with Session().activate_hydra() as session:
        composer = Composer(session)
        return [composer.compose_settings(overrides) for overrides in composer.expand_jobs(parse_overrides(arguments))]


def read_summary(directory):
    return RunDirectory(Path(directory)).read_summary()


def read_files(directory):
    """Return the bytes of each file under `directory`, by path."""
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file() and path.name != ".lock"}


def call_command(command, *arguments):
    """Run `cpid-COMMAND` in this process, which saves seconds of imports."""
    streams = [io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2)]
    with (
        mock.patch.object(sys, "argv", [command, *map(str, arguments)]),
        redirect_stdout(streams[0]),
        redirect_stderr(streams[1]),
        pytest.raises(SystemExit) as exit_info,
    ):
        import_module("cpid.run" if command == "run" else f"cpid.cli.{command}").main()
    out, err = (stream.buffer.getvalue().decode() for stream in streams)
    return SimpleNamespace(code=exit_info.value.code, out=out, err=err)


def run_expecting_success(*arguments):
    result = call_command("run", *arguments)
    assert result.code == 0, result.out + result.err
    return result


def run_expecting_error(*arguments, command="run"):
    """Return the standard error of a command that must fail with a message of at most 6 lines."""
    result = call_command(command, *arguments)
    assert result.code != 0
    assert len(result.err.splitlines()) <= 6
    return result.err


def start_process(*arguments):
    """Start `cpid-run` in a subprocess."""
    command = [sys.executable, "-m", "cpid.run", *arguments]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background jobs, CI's among them, start with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read_metrics(directory):
    return RunDirectory(Path(directory)).read_metrics().drop(columns="seconds")


def count_rows(path):
    return max(path.read_bytes().count(b"\n") - 1, 0) if path.exists() else 0


SHORT_RUN = ("num_envs=8", "algo.batch_size=512", "algo.eval_episodes=2", "threads=1")
TINY_RUN = ("num_envs=4", "algo.batch_size=80", "algo.hidden_sizes=[8]", "algo.eval_episodes=4", "total_steps=240")
CUSTOM_ENV_RUN = ("env=Gym", "env.id=known_envs:linear-v0", "cost_limit=3", *TINY_RUN)
"""Three iterations on a custom env, which take about 0.1 s."""
