"""Converts the arguments of the Python API to settings."""

import os
import shlex
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cpid.config import validation
from cpid.core.components import OBJECT_KEY, get_callable_name
from cpid.core.errors import UserError
from cpid.core.secrets import is_credential_name
from cpid.core.settings import Settings
lazy from cpid.config.compose import Composer, escape_interpolations
lazy from cpid.config.overrides import Overrides, parse_overrides
lazy from cpid.config.session import Session


def split_overrides(overrides: Iterable[str]) -> list[str]:
    """One string is split as a shell would split it."""
    return shlex.split(overrides) if isinstance(overrides, str) else list(overrides)


def compose_settings(
    values: Mapping[str, Any], overrides: Iterable[str], config_dir: str | os.PathLike[str] | None
) -> Settings:
    """Return the settings of the one run that `values`, by dotted key, and the strings `overrides` define."""
    parsed = Overrides.from_arguments(split_overrides(overrides))
    if unsupported := [*parsed.directories, *parsed.launcher]:
        raise UserError(f"{unsupported[0]} does not apply to cpid.train, which makes one run; pass folder=PATH")
    with Session([Path(config_dir)] if config_dir else [], None, parsed.hydra).activate_hydra() as session:
        choices = {key: [escape_interpolations(to_config_value(value, key))] for key, value in values.items()}
        composer = Composer(session)
        jobs = composer.expand_jobs(choices | parse_overrides(parsed.settings, session.list_options), is_sweep=False)
        if len(jobs) > 1:
            raise UserError(f"cpid.train makes one run, and these settings list {len(jobs)}; call it in a loop")
        return composer.compose_settings(jobs[0])


def describe_functions(functions: Mapping[str, Callable[..., Any]]) -> dict[str, Any]:
    """Return the config section for each function: its name, with the scalar keywords of a `partial`."""
    sections: dict[str, Any] = {}
    for role, function in functions.items():
        keywords = function.keywords if isinstance(function, partial) else {}
        scalars = [
            f"{key}={'***' if is_credential_name(key) and isinstance(value, str) else repr(value)}"
            for key, value in keywords.items()
            if isinstance(value, str | int | float)
        ]
        name = get_callable_name(function) + (f"({', '.join(scalars)})" if scalars else "")
        sections[role] = (
            {"name": validation.FUNCTION_ENV_NAME, "function": name} if role == "env" else {OBJECT_KEY: name}
        )
    return sections


def to_config_value(value: Any, key: str) -> Any:
    match value:
        case np.generic() | np.ndarray():
            return value.tolist()
        case Mapping():
            return {to_config_value(name, key): to_config_value(entry, key) for name, entry in value.items()}
        case list() | tuple():
            return [to_config_value(entry, key) for entry in value]
        case os.PathLike():
            return os.fspath(value)
        case None | str() | int() | float():
            return value
    raise UserError(f"{key} must be a number, a string, a path, or a list or dict of them, not {type(value).__name__}")
