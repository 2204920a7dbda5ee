"""Reads and writes nested dicts and lists by dotted key, such as `env.kwargs.bonus.10`."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from cpid.core.errors import UserError

_INTEGER = re.compile(r"0|-?[1-9]\d*(_\d+)*")
_BOOLEANS = {"true": True, "false": False}


def _parse_segment(container: Any, segment: str) -> Any:
    """Return the key that `segment` denotes: an existing string key, or else what Hydra parses in `{segment:...}`."""
    if isinstance(container, dict) and segment in container:
        return segment
    return int(segment) if _INTEGER.fullmatch(segment) else _BOOLEANS.get(segment.lower(), segment)


def get_nested_value(config: Any, dotted_key: str) -> Any:
    """Return the value at `dotted_key`, or None if there is none."""
    for segment in dotted_key.split("."):
        entries = dict(enumerate(config)) if isinstance(config, list) else config
        config = entries.get(_parse_segment(entries, segment)) if isinstance(entries, dict) else None
    return config


def set_nested_value(config: dict[str, Any], dotted_key: str, value: Any) -> None:
    """Set the value at `dotted_key` in place, creating missing dicts. An integer segment may index a list."""
    container: Any = config
    segments = dotted_key.split(".")
    for depth, segment in enumerate(segments, 1):
        key: Any = _parse_segment(container, segment) if depth > 1 else segment
        if isinstance(container, list) and not (isinstance(key, int) and -len(container) <= key < len(container)):
            raise UserError(f"{dotted_key}: {segment} is not an index of a list of length {len(container)}")
        if depth == len(segments):
            container[key] = value
        else:
            if not isinstance(container[key] if isinstance(container, list) else container.get(key), dict | list):
                container[key] = {}
            container = container[key]


def map_strings(function: Callable[[str, str], Any], node: Any, dotted_key: str = "") -> Any:
    """Return a copy of `node` in which each string is replaced by `function(its dotted key, the string)`."""
    prefix = f"{dotted_key}." if dotted_key else ""
    if isinstance(node, dict):
        return {key: map_strings(function, value, f"{prefix}{key}") for key, value in node.items()}
    if isinstance(node, list):
        return [map_strings(function, value, f"{prefix}{index}") for index, value in enumerate(node)]
    return function(dotted_key, node) if isinstance(node, str) else node


def find_differences(first: Any, second: Any, dotted_key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield each dotted key at which two configs differ, with its two values."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first | second:
            yield from find_differences(first.get(key), second.get(key), f"{dotted_key}.{key}".lstrip("."))
    elif first != second and repr(first) != repr(second):  # NaN is not equal to itself.
        yield dotted_key, first, second
