"""Argument parsing, error reporting and exit codes for all commands."""

import argparse
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from cpid.core.errors import EXPECTED_ERRORS, UserError, format_error
from cpid.core.importing import add_cwd_to_sys_path
from cpid.core.status import RunStatus

EXIT_CODES = {RunStatus.FINISHED: 0, RunStatus.DIVERGED: 0, RunStatus.FAILED: 1, RunStatus.INTERRUPTED: 130}


class CommandParser(argparse.ArgumentParser):
    """A parser whose help starts with `introduction`, and whose errors raise `UserError`."""

    def __init__(self, command: str, introduction: str) -> None:
        super().__init__(
            command,
            usage=argparse.SUPPRESS,
            description=introduction,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")


def run_and_exit(command: Callable[[], int]) -> NoReturn:
    """Exit with the code that `command` returns. Print an expected error without a traceback, and exit with 2."""
    # Messages have Greek letters, which some consoles and log files cannot encode.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        with add_cwd_to_sys_path():
            exit_code = command()
    except KeyboardInterrupt:
        exit_code = EXIT_CODES[RunStatus.INTERRUPTED]
    except EXPECTED_ERRORS as error:
        print(f"error: {format_error(error)}", file=sys.stderr)
        exit_code = 2
    sys.exit(exit_code)


def print_result_path(path: Path, exit_code: int) -> int:
    """Print the resume command if `exit_code` is nonzero, then the output `path`. Return `exit_code`."""
    if exit_code:
        print(f"To resume: cpid-run {shlex.quote(f'resume={path}')}")
    print(f"Results are in {path}")
    return exit_code
