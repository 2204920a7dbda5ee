"""Writes `curves.png`, in this process or in a subprocess that has already imported Matplotlib."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path

from cpid.core.garbage_collection import freeze_imports
lazy from cpid.plots.run_figure import write_run_figure
lazy from cpid.runs.run_directory import RunDirectory

_PLOT_PROCESS = ContextVar[subprocess.Popen[bytes] | None]("plot_process", default=None)


def write_run_summary(run_directory: RunDirectory, path: Path) -> None:
    """Write the summary figure of the run in `run_directory` to `path` as PNG, unless the run has no metrics."""
    if (process := _PLOT_PROCESS.get()) and process.poll() is None:
        request = json.dumps([str(run_directory.path.absolute()), str(path.absolute())])
        warnings = process.communicate(f"{request}\n".encode())[1]
        if process.returncode == 0:
            sys.stderr.write(warnings.decode(errors="replace"))
            return
    # After a failure of the subprocess, this either succeeds or raises the same error here.
    write_run_figure(run_directory, path)


@contextmanager
def start_plot_process() -> Iterator[None]:
    """Import Matplotlib on another core, in a subprocess that serves the block's first `write_run_summary`."""
    command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
    # It has its own session because an interrupted run is plotted too.
    process = subprocess.Popen(command, stdin=pipe, stdout=subprocess.DEVNULL, stderr=pipe, start_new_session=True)
    with process, _PLOT_PROCESS.set(process):
        try:
            yield
        finally:
            process.kill()


def _serve_request() -> None:
    with freeze_imports():
        import_module("cpid.plots.run_figure")
    if request := sys.stdin.readline():  # It is empty if the parent has been killed.
        run_path, path = map(Path, json.loads(request))
        write_run_figure(RunDirectory(run_path), path)


if __name__ == "__main__":
    _serve_request()
