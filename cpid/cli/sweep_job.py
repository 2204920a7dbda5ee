"""Executes one job of a sweep, in a process that may go on to execute others."""

import sys
import traceback
from contextlib import suppress
from pathlib import Path

from cpid import api
from cpid.cli.preloading import preload_trainer
from cpid.config.validation import parse_stored_config
from cpid.core.errors import UserError, format_error, redact_secrets
from cpid.core.files import lock_directory
from cpid.core.importing import add_cwd_to_sys_path
from cpid.core.status import RunStatus
from cpid.runs.job import InterruptHandler
from cpid.runs.run_directory import RunDirectory


def execute_job(path: Path, thread_count: int) -> None:
    """Run or resume the job in the run directory at `path`, and record an exception there as its failure."""
    run_directory = RunDirectory(path)
    try:
        with suppress(KeyboardInterrupt), add_cwd_to_sys_path(), InterruptHandler().install_handlers() as handler:
            preload_trainer(parse_stored_config(run_directory.read_config()))
            api.execute_job(run_directory, thread_count, handler)
    except Exception as error:
        print(redact_secrets(traceback.format_exc()), file=sys.stderr, flush=True)
        mark_failed(path, format_error(error))


def mark_failed(path: Path, message: str) -> None:
    """Record `message` as the failure of the run at `path`, unless it is complete, failed or locked."""
    run_directory = RunDirectory(path)
    with suppress(UserError), lock_directory(path):
        if not (status := run_directory.read_status()).is_complete and status != RunStatus.FAILED:
            run_directory.update_status(RunStatus.FAILED, message)
