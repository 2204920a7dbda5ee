"""Atomic writes, YAML, directory names and directory locks."""

import errno
import itertools
import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import yaml
from filelock import FileLock, SoftFileLease, Timeout

from cpid.core.errors import UserError

_MAX_NAME_BYTES = 120
_LOCKING_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
LEASE_SECONDS = 20.0


class CorruptFileError(UserError):
    """A file cannot be parsed."""


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file for writing, which atomically replaces `path` if the block succeeds."""
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    """Replace `path` with `content` atomically."""
    with open_atomic(path) as file:
        file.write(content)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Replace `path` with `content` as JSON atomically."""
    write_bytes(path, json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


def dump_yaml(content: Mapping[str, Any]) -> str:
    """Return `content` as YAML. Configs are not stored as JSON, which has no infinity and no integer keys."""
    return yaml.dump(dict(content), Dumper=_NoAliasDumper, allow_unicode=True, sort_keys=False)


def parse_yaml(text: str | bytes) -> Any:
    """Parse YAML without constructing arbitrary objects."""
    return yaml.load(text, yaml.CSafeLoader)


class _NoAliasDumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


@contextmanager
def convert_parse_errors(path: Path, advice: str = "Restore it from a backup.") -> Iterator[None]:
    """Convert an error in parsing `path` to `CorruptFileError`, whose message ends with `advice`."""
    try:
        yield
    except UserError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, EOFError, zipfile.BadZipFile, yaml.YAMLError) as error:
        raise CorruptFileError(f"{path} is damaged ({type(error).__name__}). {advice}") from error


def format_directory_name(segments: Sequence[str]) -> str:
    """Join `segments` into a file name that needs no shell quoting and is valid on every platform."""
    name = re.sub(r"[^\w.=+-]+", "-", "_".join(segments)).strip("-.")
    return name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")


def create_unique_directory(parent: Path, name: str) -> Path:
    """Create `parent/name`, or the first of `name_2`, `name_3`... that does not exist, and return it."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        path = parent / (name if number == 1 else f"{name}_{number}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path


@contextmanager
def lock_directory(directory: Path, timeout: float = 1.0) -> Iterator[None]:
    """Hold an inter-process lock on `directory`. Raise `UserError` if it is not acquired within `timeout` seconds."""
    with ExitStack() as stack:
        try:
            try:
                stack.enter_context(FileLock(directory / ".lock", timeout=timeout, fallback_to_soft=False))
            except OSError as error:
                if error.errno not in _LOCKING_UNSUPPORTED:
                    raise
                # Some cluster file systems do not support locks. A marker file would outlive a crashed node, whereas a
                # lease expires when its holder stops renewing it.
                timeout = timeout and 1.5 * LEASE_SECONDS
                stack.enter_context(SoftFileLease(directory / ".lease", lease_duration=LEASE_SECONDS, timeout=timeout))
        except Timeout:
            raise UserError(f"another process is running in {directory}; wait for it or stop it first") from None
        yield
