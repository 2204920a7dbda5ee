"""Submits a sweep's jobs to Slurm, and monitors them with `squeue`.

submitit's own monitoring is not sufficient: it waits indefinitely for a job in the state PREEMPTED, it requires `sacct`
to detect a killed job, and it does not know the jobs of an earlier command.
"""

import getpass
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import Thread
from typing import Any

from cpid.core.status import RunStatus
from cpid.runs.run_directory import RunDirectory

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.5, 30.0


def get_submission_directory(submitit_folder: str, run_directory: RunDirectory) -> Path:
    """Return the directory under the launcher's `submitit_folder` that has a subdirectory per Slurm job of this run."""
    root, sweep_path = Path(submitit_folder.partition("%")[0]), run_directory.path.parent
    # A custom folder outside the sweep directory may be shared with other sweeps.
    return (root if root.is_relative_to(sweep_path) else root / sweep_path.name) / run_directory.path.name


def _list_queued_job_ids() -> set[str] | None:
    """Return the ids of the user's pending and running jobs, or None if `squeue` fails."""
    command = ["squeue", "--noheader", "--all", "--format=%i", f"--user={getpass.getuser()}"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        print(f"squeue failed, and will be retried: {result.stderr.strip()}", file=sys.stderr, flush=True)
        return None
    return set(result.stdout.split())


def run_jobs(
    run_directories: Sequence[RunDirectory],
    submit: Callable[[RunDirectory], Any],
    submitit_folder: str,
    max_job_count: int,
) -> None:
    """Call the blocking `submit` for each run that is not in the queue, and return when all have left the queue."""

    def list_job_ids(run_directory: RunDirectory) -> set[str]:
        return {path.name for path in get_submission_directory(submitit_folder, run_directory).glob("[0-9]*/")}

    previous_ids = {run: list_job_ids(run) for run in run_directories}
    queued_ids: set[str] | None = set()
    while any(previous_ids.values()) and (queued_ids := _list_queued_job_ids()) is None:
        time.sleep(_MAX_POLL_SECONDS)
    # The thread is None for a job that an earlier command submitted.
    active: dict[RunDirectory, Thread | None] = {
        run: None for run, ids in previous_ids.items() if ids & (queued_ids or set())
    }
    unsubmitted = deque(run for run in run_directories if run not in active and run.has_work_left)
    poll_seconds, next_poll_time = _MIN_POLL_SECONDS, 0.0
    while unsubmitted or active:
        while unsubmitted and len(active) < max_job_count:
            run = unsubmitted.popleft()
            active[run] = thread = Thread(target=submit, args=(run,), daemon=True)
            thread.start()
        time.sleep(_MIN_POLL_SECONDS)
        active = {run: thread for run, thread in active.items() if thread is None or thread.is_alive()}
        if active and time.monotonic() >= next_poll_time:
            poll_seconds = min(1.5 * poll_seconds, _MAX_POLL_SECONDS)
            next_poll_time = time.monotonic() + poll_seconds
            # The ids are listed first, so that a job submitted after the call to squeue is not taken for finished.
            job_ids = {run: list_job_ids(run) for run in active}
            if (queued_ids := _list_queued_job_ids()) is not None:
                active = {
                    run: thread
                    for run, thread in active.items()
                    if job_ids[run] & queued_ids or (thread and job_ids[run] == previous_ids[run])
                }


@contextmanager
def record_termination(run_directory: RunDirectory) -> Iterator[None]:
    """Mark the run as interrupted on SIGTERM, which submitit ignores, and which Slurm follows with SIGKILL."""
    previous_handler = signal.getsignal(signal.SIGTERM)

    def handle_sigterm(signal_number: int, frame: Any) -> None:
        if run_directory.read_status() == RunStatus.RUNNING:
            run_directory.update_status(RunStatus.INTERRUPTED, "Cancelled or preempted by the scheduler.")
        if callable(previous_handler):
            previous_handler(signal_number, frame)

    signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
