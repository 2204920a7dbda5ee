"""Runs a sweep's unfinished jobs with Hydra's launcher. `sweeps.py` starts it with the sweep directory and its pid."""

import copy
import multiprocessing
import os
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import hydra
import psutil
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.types import HydraContext
from joblib.externals import loky
from omegaconf import DictConfig

from cpid.core.garbage_collection import freeze_imports
from cpid.core.resources import get_core_count, kill_workers
from cpid.core.status import RunStatus

# joblib's workers import this module too, and the first job waits for them. They need none of these.
lazy from cpid.cli import slurm, sweep_job
lazy from cpid.config.launcher import LauncherConfig, get_launcher_option, is_slurm
lazy from cpid.config.overrides import quote_value
lazy from cpid.config.session import VERSION_BASE
lazy from cpid.runs.run_directory import RunDirectory
lazy from cpid.runs.sweep import Sweep

_MAX_RELAUNCHES = 3


@dataclass(frozen=True)
class SweepTaskFunction:
    """Hydra's task function. A job's settings, already validated, are in its run directory."""

    sweep_path: Path
    thread_count: int | None
    use_subprocess: bool

    def __call__(self, composed: DictConfig) -> None:
        path, thread_count = self.sweep_path / composed.job, self.thread_count or get_core_count()
        if not self.use_subprocess:
            with slurm.record_termination(RunDirectory(path)):
                sweep_job.execute_job(path, thread_count)
            return
        try:
            _get_job_executor().submit(_execute_job, path, thread_count).result()
        except BrokenExecutor:
            traceback.print_exc()
            _get_job_executor.cache_clear()
            sweep_job.mark_failed(path, "Its process was killed, possibly for lack of memory.")


def _execute_job(path: Path, thread_count: int) -> None:
    """A joblib worker pickles this function, because pickling the one that it calls would import that module."""
    sweep_job.execute_job(path, thread_count)


@cache
def _get_job_executor() -> Any:
    """A killed joblib worker aborts the whole sweep, so each worker runs its jobs in a subprocess."""
    return loky.ProcessPoolExecutor(max_workers=1, initializer=_initialize_subprocess, initargs=(os.getpid(),))


def _initialize_subprocess(parent_pid: int) -> None:
    # A custom env may start processes, which do not support loky's start method.
    multiprocessing.set_start_method("spawn", force=True)
    _exit_with_parent(parent_pid)
    with freeze_imports():
        import_module("cpid.cli.sweep_job")


def _exit_with_parent(parent_pid: int) -> None:
    """This polls, because on Windows a thread that blocks on standard input can deadlock imports."""

    def poll_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        _kill_children_and_exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()


def _kill_children_and_exit(exit_code: int) -> NoReturn:
    kill_workers(psutil.Process().children(recursive=True))
    sys.stderr.flush()
    os._exit(exit_code)


def _create_launcher(config: LauncherConfig, task_function: SweepTaskFunction) -> Any:
    """Hydra composes again for each job and rejects a changed launcher, so the launcher is in the primary config."""
    choices = {"launcher": get_launcher_option(config), "job_logging": "none", "hydra_logging": "none"}
    defaults = ["_self_", *({f"override hydra/{group}": option} for group, option in choices.items())]
    hydra_node = {"launcher": config, "output_subdir": None, "sweep": {"subdir": ""}}
    ConfigStore.instance().store("cpid_launch", {"defaults": defaults, "hydra": hydra_node})
    hydra.initialize(config_path=None, job_name="cpid", version_base=VERSION_BASE)
    overrides = [f"hydra.sweep.dir={quote_value(str(task_function.sweep_path))}"]
    composed = hydra.compose("cpid_launch", overrides, return_hydra_config=True)
    HydraConfig.instance().set_config(composed)
    no_op_callbacks: Any = Callback()
    context = HydraContext(GlobalHydra.instance().config_loader(), no_op_callbacks)
    return Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task_function, config=composed)


def _launch_jobs(launcher: Any, run_directories: Sequence[RunDirectory]) -> bool:
    """Run these jobs, and return whether the launcher itself succeeded."""
    try:
        launcher.launch([[f"+job={quote_value(run.path.name)}"] for run in run_directories], initial_job_idx=0)
    except Exception:
        traceback.print_exc()
        return False
    return True


def _list_pending_jobs(sweep: Sweep) -> list[RunDirectory]:
    return [run for run in sweep.list_run_directories() if run.has_work_left and run.read_status() != RunStatus.FAILED]


def _run_with_joblib(sweep: Sweep, config: LauncherConfig) -> None:
    core_count, worker_count = get_core_count(), config["n_jobs"]
    if worker_count < 1:
        thread_counts = [(run.read_config() | run.read_request())["threads"] or 1 for run in _list_pending_jobs(sweep)]
        worker_count = max(min(core_count // max(thread_counts, default=1), len(thread_counts)), 1)
    task_function = SweepTaskFunction(sweep.path, max(core_count // worker_count, 1), use_subprocess=True)
    launcher = _create_launcher(config | {"n_jobs": worker_count, "batch_size": "1"}, task_function)
    for _ in range(1 + _MAX_RELAUNCHES):
        if _launch_jobs(launcher, _list_pending_jobs(sweep)):
            break


def _run_with_submitit(sweep: Sweep, config: LauncherConfig) -> None:
    """Submit each job separately: in a job array, submitit stops waiting for the others when one is killed."""
    launcher = _create_launcher(config, SweepTaskFunction(sweep.path, config["cpus_per_task"], use_subprocess=False))
    if not is_slurm(config):
        with ThreadPoolExecutor(get_core_count()) as pool:
            pool.map(lambda run_directory: _launch_jobs(launcher, [run_directory]), _list_pending_jobs(sweep))
        return
    submitit_folder = launcher.params["submitit_folder"]

    def submit_job(run_directory: RunDirectory) -> None:
        job_launcher = copy.copy(launcher)
        directory = slurm.get_submission_directory(submitit_folder, run_directory)
        job_launcher.params = launcher.params | {"submitit_folder": str(directory / "%j")}
        _launch_jobs(job_launcher, [run_directory])

    slurm.run_jobs(_list_pending_jobs(sweep), submit_job, submitit_folder, config["array_parallelism"])


def main() -> None:
    _exit_with_parent(int(sys.argv[2]))
    sweep = Sweep.read(Path(sys.argv[1]).absolute())
    assert isinstance(sweep.launcher, dict)
    run_jobs = _run_with_joblib if get_launcher_option(sweep.launcher) == "joblib" else _run_with_submitit
    run_jobs(sweep, sweep.launcher)
    _kill_children_and_exit(0)


if __name__ == "__main__":
    # Run under the module's real name, so that workers import `SweepTaskFunction` instead of receiving a pickled copy.
    from cpid.cli import launch

    launch.main()
