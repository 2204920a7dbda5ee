"""Parses overrides in Hydra's grammar, from the command line or from an experiment's `runs`."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString, RangeSweep, ValueType
from hydra.errors import OverrideParseException

from cpid.core.errors import UserError

MAX_JOBS = 100_000
SWEEPER_ADVICE = (
    "cpid runs grid sweeps and does not load Hydra's sweeper plugins; "
    "for a search with Optuna, adapt examples/optuna_search.py, which calls cpid.train"
)
_DIRECTORY_KEYS = ("resume", "hydra.run.dir", "hydra.sweep.dir")
_LAUNCHER_KEYS = ("hydra/launcher", "hydra.launcher")
_HYDRA_KEYS = (*_LAUNCHER_KEYS, "hydra.searchpath", "hydra.mode", "hydra.sweep.subdir", "hydra.job.name")
_STRING_KEYS = ("env.python", "env.path", "algo.policy", "init", "label")

type Choices = dict[str, list[Any]]
"""The values of each setting by dotted key: one, or several in a sweep."""


@dataclass
class Overrides:
    """Command-line overrides, split by what they configure."""

    directories: dict[str, str] = field(default_factory=dict)
    """Paths by key. They are taken literally, and not parsed by Hydra's grammar."""
    hydra: list[str] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)

    @classmethod
    def from_arguments(cls, arguments: Iterable[str]) -> Overrides:
        """Split `KEY=VALUE` strings, and reject those of Hydra's settings that have no effect."""
        overrides = cls()
        for argument in arguments:
            key, _, value = argument.lstrip("+").partition("=")
            if key in _DIRECTORY_KEYS:
                if not value:
                    raise UserError(f"{key} takes a directory")
                overrides.directories[key] = value[1:-1] if value[0] == value[-1] in "'\"" else value
            elif key.startswith(_HYDRA_KEYS):
                overrides.hydra.append(argument)
            elif key.startswith(("hydra/sweeper", "hydra.sweeper")):
                raise UserError(f"{key} has no effect here: {SWEEPER_ADVICE}")
            elif key.startswith(("hydra.", "hydra/")):
                supported_keys = ", ".join((*_DIRECTORY_KEYS[1:], *_HYDRA_KEYS))
                raise UserError(f"{key} has no effect here; cpid uses {supported_keys}")
            else:
                overrides.settings.append(argument)
        return overrides

    @property
    def launcher(self) -> list[str]:
        """The overrides that choose or configure the launcher."""
        return [argument for argument in self.hydra if argument.lstrip("+").startswith(_LAUNCHER_KEYS)]


def quote_value(text: str) -> str:
    """Return `text` as an override's value that Hydra takes literally."""
    return QuotedString(text.replace("${", "\\${"), Quote.single).with_quotes()


def parse_overrides(arguments: Iterable[str], list_options: Callable[[str], list[str]] = lambda group: []) -> Choices:
    """Return the values of each `KEY=VALUE` in `arguments`. `list_options(group)` gives the names for `glob(...)`.

    A `+` before a key is ignored, because the settings classes validate every key.
    """
    return {override.key_or_group: _list_values(override, list_options) for override in map(_parse_argument, arguments)}


def _list_values(override: Override, list_options: Callable[[str], list[str]]) -> list[Any]:
    value, argument = override.value(), override.input_line
    if override.is_delete() and "." not in override.key_or_group:
        return [None]
    if override.is_delete() or override.value_type == ValueType.INTERVAL_SWEEP:
        advice = "" if override.is_delete() else f". {SWEEPER_ADVICE}"
        raise UserError(f"cannot use {argument}; give a value, a list a,b,c or range(a,b,step){advice}")
    if isinstance(value, RangeSweep) and not value.step:
        raise UserError(f"{argument} has a step of 0")
    if isinstance(value, Glob):
        values = value.filter(list_options(override.key_or_group))
    elif override.is_sweep_override():
        values = list(itertools.islice(override.sweep_iterator(_unquote_strings), MAX_JOBS + 1))
    else:
        return [value]
    if not values:
        raise UserError(f"{argument} gives no values")
    return values


def _unquote_strings(element: Any) -> Any:
    match element:
        case QuotedString():
            return element.text
        case list():
            return list(map(_unquote_strings, element))
        case dict():
            return {_unquote_strings(key): _unquote_strings(value) for key, value in element.items()}
    return element


def _parse_argument(argument: str) -> Override:
    key, separator, value = argument.partition("=")
    if not (separator or key.startswith("~")):
        raise UserError(f"{argument} is not a setting; write NAME=VALUE, as in kp=0.1")
    candidates = [argument]
    # Hydra's grammar rejects accents, brackets and equals signs, which paths and labels often contain.
    if key.lstrip("+") in _STRING_KEYS or (not value.isascii() and not set(value) & set("[]{}'\"")):
        candidates.append(f"{key}={','.join(map(quote_value, value.split(',')))}")
    for candidate in candidates:
        try:
            return OverridesParser.create().parse_overrides([candidate])[0]
        except OverrideParseException:
            continue
    raise UserError(f"cannot parse {argument}; quote the string, as in \"{key}='...'\"")
