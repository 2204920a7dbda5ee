"""The CPU cores and memory available to this process, within the limits of its container or cluster job."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil
lazy import joblib

from cpid.core.errors import UserError

_PROCESS_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def get_core_count() -> int:
    """Return the number of cores that this process may use."""
    return joblib.cpu_count()


def get_available_memory() -> int:
    """Return the memory in bytes that this process may use."""
    limits = [psutil.virtual_memory().total, *_read_cgroup_memory_limits()]
    if psutil.LINUX and (limit := (process := psutil.Process()).rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        limits.append(limit - process.memory_info().vms)  # From `ulimit -v`, which includes mapped libraries.
    return min(limits)


def _read_cgroup_memory_limits() -> list[int]:
    """Return the memory limits of this process's cgroups (version 1 or 2) and of their ancestors."""
    limits = []
    for line in _PROCESS_CGROUPS.read_text().splitlines() if _PROCESS_CGROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        group, file = PurePosixPath(name.lstrip("/")), "memory.limit_in_bytes" if controller else "memory.max"
        for level in (group, *group.parents):
            with suppress(OSError, ValueError):  # No such file, or "max".
                limits.append(int((_CGROUP_ROOT / controller / level / file).read_text()))
    return limits


def require_memory(byte_count: float, description: str) -> None:
    """Raise `UserError`, with `description` as its subject, if `byte_count` exceeds the available memory."""
    if byte_count > (memory := get_available_memory()):
        raise UserError(
            f"{description} needs about {byte_count / 1e9:,.1f} GB of memory, and {memory / 1e9:.1f} GB is available"
        )


def kill_workers(processes: Iterable[psutil.Process]) -> None:
    """Kill `processes` except the resource trackers, which then remove the workers' files in /dev/shm and exit."""
    for process in processes:
        with suppress(psutil.Error):
            if "resource_tracker import main" not in " ".join(process.cmdline()):
                process.kill()
