"""Detects that an input outside a run's config has changed: a file, the `init` policy or a Python object."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from cpid.core.errors import UserError
from cpid.core.hashing import UNHASHABLE, compute_object_digest
from cpid.core.keys import get_nested_value
from cpid.core.settings import Settings
from cpid.runs.checkpoints import compute_array_digest
from cpid.runs.run_directory import CHECKPOINT_FILE, RunDirectory, find_policy_file
from cpid.safe_rl.settings import DeepRlSettings

_FUNCTION_KEYS = {"env": "env.function", "multiplier": "multiplier", "update": "update", "network": "network"}


def compute_file_digests(settings: Settings, include_init: bool = True) -> dict[str, str]:
    """Return the current digest of each file or table that `settings` names, by dotted key."""
    digests = settings.resolve_secrets().compute_input_digests()
    if include_init and isinstance(settings, DeepRlSettings) and settings.init:
        digests["init"] = compute_array_digest(find_policy_file(Path(settings.init)))
    return digests


def compute_function_digests(functions: Mapping[str, Callable[..., Any]]) -> dict[str, str]:
    """Return the digest of each object passed to `cpid.train`. Call it before the objects, which may have state."""
    return {key: compute_object_digest(functions[role]) for role, key in _FUNCTION_KEYS.items() if role in functions}


def compare_input_digests(run_directory: RunDirectory, settings: Settings, current: Mapping[str, str]) -> None:
    """Raise if one of the `current` digests differs from that in `settings`. Runs of formats 1 and 2 have none."""
    for key in sorted(current.keys() & settings.input_digests.keys()):
        if UNHASHABLE in (current[key], settings.input_digests[key]):
            raise UserError(
                f"cannot verify that {key} is the object that {run_directory.path} was trained with: it refers to "
                "state that cannot be hashed, such as a generator or an open file. Pass another folder="
            )
        if current[key] == settings.input_digests[key]:
            continue
        if key in _FUNCTION_KEYS.values():
            raise UserError(
                f"{key} differs from the object that {run_directory.path} was trained with, in its code, its arguments "
                "or a variable that it reads. Pass another folder=. If only state that its calls modify has changed, "
                "such as a counter, restore the initial state or resume in a new process"
            )
        raise UserError(
            f"the contents of {key}={get_nested_value(settings.to_config(), key)} have changed since "
            f"{run_directory.path} was created; restore them, or start a new run in another directory"
        )


def verify_input_digests(run_directory: RunDirectory, settings: Settings, allow_missing: bool = False) -> None:
    """Raise if a file that the run depends on has changed. With `allow_missing`, an unreadable one is accepted."""
    if not settings.input_digests:
        return
    try:
        # `init` is read only before the first checkpoint.
        current = compute_file_digests(settings, include_init=not (run_directory.path / CHECKPOINT_FILE).exists())
    except UserError, OSError:
        if allow_missing:
            return
        raise
    compare_input_digests(run_directory, settings, current)
