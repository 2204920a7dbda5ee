"""The environment and the timing of the processes that benchmarks start."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

DIRECTORY = Path(__file__).resolve().parent


def unset_openblas_overrides() -> None:
    """Let OpenBLAS detect the CPU, in subprocesses and, if NumPy has not been imported yet, in this process.

    A container may force generic kernels through these variables, which can halve the speed of a matrix product.
    """
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)


def get_environment() -> dict[str, str]:
    """Return environment variables under which any interpreter can import the modules of this directory."""
    paths = [Path(path).absolute() for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [DIRECTORY, *paths]))}


def resolve_interpreter(python: str) -> str:
    """Return `python` in a form that is valid in any directory. Following its symlink would leave its venv."""
    return str(Path(python).absolute()) if os.sep in python else python


def run_python(python: str, arguments: Sequence[str]) -> tuple[str, float]:
    """Run `python` in a temporary directory, and return its output and its wall time in seconds.

    If cpid had to compile kernels, the run is repeated with the cache warm.
    """
    for _ in range(2):
        with tempfile.TemporaryDirectory() as directory:
            start_time = time.monotonic()
            command = [python, *arguments]
            result = subprocess.run(command, cwd=directory, env=get_environment(), capture_output=True, text=True)
            seconds = time.monotonic() - start_time
        if result.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")
        if "Compiling" not in result.stderr:
            return result.stdout, seconds
    sys.exit(f"{python} compiled its kernels twice, so its cache directory is not writable")


def measure_rate(python: str, arguments: Sequence[str]) -> float:
    """Return the number that `python` prints last."""
    return float(run_python(python, arguments)[0].split()[-1])
