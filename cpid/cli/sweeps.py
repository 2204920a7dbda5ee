"""Starts, extends and supervises a sweep: the progress display, interruption, and the results table.

The jobs run under `launch.py`, in a subprocess whose output goes to `sweep.log`.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from cpid.cli import common as cli
from cpid.config import resume, validation
from cpid.config.input_digests import compare_input_digests, compute_file_digests
from cpid.config.launcher import LauncherConfig, is_slurm, validate_launcher
from cpid.core.errors import UserError
from cpid.core.files import dump_yaml, format_directory_name, lock_directory
from cpid.core.keys import get_nested_value
from cpid.core.resources import kill_workers
from cpid.core.secrets import collect_credentials, export_variables, mask_credentials
from cpid.core.settings import INPUT_DIGESTS, Settings
from cpid.core.status import RunStatus
from cpid.runs import metrics
from cpid.runs.job import InterruptHandler
from cpid.runs.progress import Progress
from cpid.runs.run_directory import CONFIG_FILE, METRICS_FILE, SWEEP_FILE, RunDirectory
from cpid.runs.sweep import Sweep
lazy from cpid.plots import loading, tables

LOG_FILE = "sweep.log"
_POLL_SECONDS = 0.25
_ACTIVE_STATUSES = (RunStatus.WAITING, RunStatus.RUNNING)


class JobSpec(NamedTuple):
    """A job that the command requests."""

    overrides: Mapping[str, Any]
    settings: Settings
    name: str
    """The value of `hydra.sweep.subdir`, or "" to name the job by its overrides."""


def format_name_segment(key: str, value: Any) -> str:
    """Return the `key=value` segment of a directory name."""
    if mask_credentials(value, key) != value and not isinstance(value, dict):
        return key
    if isinstance(value, dict):
        value = "-".join(map(str, value))
    text = Path(value).name if isinstance(value, str) else json.dumps(value)
    return f"{key}={text.removesuffix('.0') if isinstance(value, float) else text}"


def start_sweep(jobs: Sequence[JobSpec], launcher: LauncherConfig, get_output_directory: Callable[[], Path]) -> int:
    """Run `jobs`, and return the exit code. If the directory holds a sweep, add only the jobs that it lacks."""
    validate_launcher(launcher)
    credentials = collect_credentials(job.settings.logger for job in jobs)
    digest_cache: dict[str, dict[str, str]] = {}
    for job in jobs:
        validation.check_inputs(job.settings)
        if not is_slurm(launcher):
            validation.check_device(job.settings)
        job.settings.input_digests = _get_file_digests(job.settings, digest_cache)
    (path := get_output_directory()).mkdir(parents=True, exist_ok=True)
    with lock_directory(path), export_variables(credentials):
        if not (path / SWEEP_FILE).exists() and any((path / name).exists() for name in (CONFIG_FILE, "results.csv")):
            raise UserError(f"{path} already holds a run; choose another hydra.sweep.dir, or use resume={path}")
        sweep = Sweep.read(path) if (path / SWEEP_FILE).exists() else Sweep(path)
        sweep.add_jobs(_find_new_jobs(sweep, jobs))
        sweep.launcher = launcher
        sweep.write()
        return _run_sweep(sweep, launcher)


def _get_file_digests(
    settings: Settings, cache: dict[str, dict[str, str]], include_init: bool = True
) -> dict[str, str]:
    """Hash each input once for all the jobs that share it."""
    if (key := repr(settings.model_dump(include={"algo", "env", "init"}))) not in cache:
        cache[key] = compute_file_digests(settings, include_init)
    return cache[key]


def _find_new_jobs(sweep: Sweep, jobs: Sequence[JobSpec]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and config of each job that `sweep` lacks. A duplicate would count as a second seed."""
    initial_configs = [validation.parse_stored_config(config).to_config() for config in sweep.jobs.values()]
    # A job that has been extended matches at its initial length and at its current one.
    current_configs = [
        validation.parse_stored_config(run_directory.read_config()).to_config()
        for run_directory in sweep.list_run_directories()
    ]
    configs = [job.settings.to_config() for job in jobs]
    varying_keys = [
        key
        for key in dict.fromkeys(key for job in jobs for key in job.overrides)
        if len({repr(job.overrides.get(key)) for job in jobs}) > 1
        or any(_get_setting(config, key) != _get_setting(configs[0], key) for config in initial_configs)
    ]
    identities = set(map(_get_job_identity, [*initial_configs, *current_configs]))
    for job, config in zip(jobs, configs, strict=True):
        # A job of format 1 or 2 has no digests, and matches on its settings alone.
        identity, identity_without_digests = _get_job_identity(config), _get_job_identity(config | {INPUT_DIGESTS: {}})
        if identities.isdisjoint((identity, identity_without_digests)):
            identities.add(identity)
            segments = [format_name_segment(key, job.overrides[key]) for key in varying_keys if key in job.overrides]
            yield format_directory_name(segments if job.name == "" else [str(job.name)]) or "run", config


def _get_setting(config: Mapping[str, Any], key: str) -> Any:
    return get_nested_value(config, f"{key}.name" if key in ("algo", "env") else key)


def _get_job_identity(config: Mapping[str, Any]) -> str:
    identity = {key: value for key, value in config.items() if key not in (*resume.RUNTIME_KEYS, INPUT_DIGESTS)}
    identity["algo"] = {key: value for key, value in config["algo"].items() if key != "eval_episodes"}
    return dump_yaml(identity | {INPUT_DIGESTS: config.get(INPUT_DIGESTS, {})})


def resume_sweep(sweep: Sweep, changes: Mapping[str, Any], launcher: LauncherConfig) -> int:
    """Run the unfinished jobs with `changes`, and return the exit code. Every job is validated before any changes."""
    with lock_directory(sweep.path), export_variables(collect_credentials([changes.get("logger")])):
        run_directories = sweep.list_run_directories()
        validate_launcher(launcher)
        if changes:
            for run_directory in run_directories:
                with lock_directory(run_directory.path):
                    resume.validate_resume(run_directory, changes, check_device=not is_slurm(launcher))
            for run_directory in run_directories:
                run_directory.write_request(run_directory.read_request() | dict(changes))
        else:
            _validate_inputs(run_directories)
        if launcher != sweep.launcher:
            sweep.launcher = launcher
            sweep.write()
        return _run_sweep(sweep, launcher)


def _validate_inputs(run_directories: Sequence[RunDirectory]) -> None:
    """Raise if a secret is not set, or if an input file has changed and no job is for its current contents."""
    jobs = {run: validation.parse_stored_config(run.read_config() | run.read_request()) for run in run_directories}
    stored_digests = {digest for settings in jobs.values() for digest in settings.input_digests.values()}
    digest_cache: dict[str, dict[str, str]] = {}
    for run_directory, settings in jobs.items():
        if run_directory.has_work_left:
            validation.check_secrets(settings)
        digests = {}
        with suppress(UserError, OSError):  # An unreadable file fails only the jobs that still need it.
            digests = _get_file_digests(settings, digest_cache, include_init=False) if settings.input_digests else {}
        unmatched_digests = {key: digest for key, digest in digests.items() if digest not in stored_digests}
        compare_input_digests(run_directory, settings, unmatched_digests)


def _run_sweep(sweep: Sweep, launcher: LauncherConfig) -> int:
    """Run the jobs that have work left, print the results of all jobs, and return the exit code."""
    with InterruptHandler().install_handlers():
        run_directories = sweep.list_run_directories()
        pending = [run_directory for run_directory in run_directories if run_directory.has_work_left]
        try:
            if pending:
                _supervise_launcher(sweep.path, pending, len(run_directories))
        except KeyboardInterrupt:
            if is_slurm(launcher):
                print("Stopped monitoring. Submitted jobs stay on the cluster; scancel --name=cpid cancels them.")
            else:
                _update_statuses(pending, [RunStatus.RUNNING], RunStatus.INTERRUPTED, "Interrupted.")
                print("Interrupted.")
            return cli.print_result_path(sweep.path, cli.EXIT_CODES[RunStatus.INTERRUPTED])
        message = f"Its process was killed or did not start; see {sweep.path / LOG_FILE}."
        _update_statuses(pending, _ACTIVE_STATUSES, RunStatus.FAILED, message)
        return _print_results(sweep.path, run_directories)


def _supervise_launcher(path: Path, pending: list[RunDirectory], job_count: int) -> None:
    stale_statuses = RunStatus.RUNNING, RunStatus.FAILED
    _update_statuses(pending, stale_statuses, RunStatus.INTERRUPTED, "Waiting to be resumed.", lock_timeout=0)
    budgets = {
        run: validation.parse_stored_config(run.read_config() | run.read_request()).get_budget() for run in pending
    }
    with (path / LOG_FILE).open("ab") as log:
        # The resource trackers would report the files that they remove for killed workers as leaks.
        flags = ["-P", "-W", "ignore:resource_tracker"]
        command = [sys.executable, *flags, "-m", "cpid.cli.launch", str(path), str(os.getpid())]
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    statuses = dict.fromkeys(pending, RunStatus.WAITING)
    descendants: list[psutil.Process] = []
    try:
        import_module("cpid.plots.tables")  # For the results table, while a core is still idle.
        with closing(Progress(job_count, "jobs", job_count - len(pending))) as progress:
            while process.poll() is None:
                descendants = process.children(recursive=True) or descendants
                statuses |= {run: _read_display_status(run) for run in statuses if statuses[run] in _ACTIVE_STATUSES}
                counts = Counter(statuses.values())
                completed: float = job_count - sum(counts[status] for status in _ACTIVE_STATUSES)
                for run, budget in budgets.items():
                    if statuses[run] == RunStatus.RUNNING:
                        completed += min(
                            metrics.read_last_value(run.path / METRICS_FILE, budget.column) / budget.total, 1
                        )
                progress.show_status(
                    completed, ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
                )
                with suppress(psutil.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
    finally:
        if process.poll() is None:
            process.suspend()  # Otherwise it would replace the workers as they are killed.
            descendants = [process, *process.children(recursive=True)]
        kill_workers(descendants)
        process.wait()


def _read_display_status(run_directory: RunDirectory) -> RunStatus:
    status = run_directory.read_status()
    is_current = status in (RunStatus.RUNNING, RunStatus.FAILED) or not run_directory.has_work_left
    return status if is_current else RunStatus.WAITING


def _update_statuses(
    run_directories: Sequence[RunDirectory],
    old_statuses: Collection[RunStatus],
    new_status: RunStatus,
    message: str,
    lock_timeout: float = 1,
) -> None:
    """Set `new_status` in each run that has one of `old_statuses` and that no other process has locked."""
    for run_directory in run_directories:
        if run_directory.read_status() in old_statuses:
            with suppress(UserError), lock_directory(run_directory.path, lock_timeout):
                if run_directory.read_status() in old_statuses:
                    run_directory.update_status(new_status, message)


def _print_results(path: Path, run_directories: Sequence[RunDirectory]) -> int:
    table = tables.build_results_table(loading.find_runs([path]))
    tables.write_csv(table, path / "results.csv")
    print(tables.format_text(tables.format_results_table(table)))
    unfinished = [run_directory for run_directory in run_directories if run_directory.has_work_left]
    for run_directory in unfinished:
        status, message = run_directory.read_status(), run_directory.read_summary().get("message", "")
        outcome = f"keeps its earlier result; see {path / LOG_FILE}" if status.is_complete else f"{status}: {message}"
        print(run_directory.path.name, outcome, file=sys.stderr)
    return cli.print_result_path(path, cli.EXIT_CODES[RunStatus.FAILED] if unfinished else 0)
