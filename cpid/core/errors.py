"""Errors that the commands print as a short message, without a traceback."""

import errno
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(ValueError):
    """An invalid setting, file or directory, which the user must change."""


class RunFailure(RuntimeError):
    """A run cannot continue, for example because its networks contain NaN."""


EXPECTED_ERRORS = (UserError, RunFailure, OSError, MemoryError)
"""The errors whose message is sufficient without a traceback."""

_MIN_SECRET_LENGTH = 8
"""A shorter string would also match unrelated text."""
_secrets: set[str] = set()


def register_secret(value: str) -> None:
    """Make `redact_secrets` remove `value` for the rest of this process."""
    if len(value) >= _MIN_SECRET_LENGTH:
        _secrets.add(value)


def redact_secrets(text: str) -> str:
    """Return `text` with `***` in place of each registered secret. A library's error may quote its arguments."""
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def suggest_name(name: str, valid_names: Iterable[str], prefix: str = "") -> str:
    """Return "; did you mean X?" for the entry of `valid_names` most similar to `name`, or "" if none is similar."""
    by_lower_case = {option.lower(): option for option in valid_names}
    matches = get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    return f"; did you mean {prefix}{by_lower_case[matches[0]]}?" if matches else ""


def format_error(error: BaseException) -> str:
    """Return the message to print or store for `error`, without secrets. It names the type of an unexpected error."""
    return redact_secrets(_format_message(error))


def _format_message(error: BaseException) -> str:
    if isinstance(error, UserError | RunFailure):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory; reduce the problem size or the batch size, or give the job more memory."
    if isinstance(error, OSError) and error.strerror:
        advice = "; free some space and try again" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        return (f"{error.strerror}: {error.filename}" if error.filename else error.strerror) + advice
    return f"{type(error).__name__}: {error}"


@contextmanager
def convert_system_exit() -> Iterator[None]:
    """Convert a `SystemExit` from user code to `RunFailure`, so that it fails only the current run."""
    try:
        yield
    except SystemExit as error:
        frame, line_number = list(traceback.walk_tb(error.__traceback__))[-1]
        # submitit calls sys.exit after it has requeued the job.
        if frame.f_globals.get("__name__", "").startswith("submitit"):
            raise
        raise RunFailure(f"{frame.f_code.co_filename} called sys.exit({error.code!r}) at line {line_number}") from error
