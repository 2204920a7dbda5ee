"""Formatting of settings for legends, titles and table headers."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any
from unicodedata import east_asian_width

from cpid.safe_rl.registry import ALGORITHMS

COMPONENT_KEYS = ("multiplier", "update", "network")
NAME_KEYS = ("label", "algo", "env", "gains", "task", *COMPONENT_KEYS)
"""Settings whose value is displayed without its key."""
METHOD_KEYS = ("label", "algo", *COMPONENT_KEYS)
"""Settings that make up a method's name."""
LSTM_NAME, LSTM_SIZE = "LSTM", "algo.lstm_size"
"""A run with the setting `LSTM_SIZE` is loaded with `LSTM_NAME` as its `network`."""

_DISPLAY_NAMES = {
    "vi": "VI",
    "pid_vi": "PID-VI",
    "policy_iteration": "Policy iteration",
    "td": "TD",
    "pid_td": "PID TD",
    "q_learning": "Q-learning",
    "pid_q_learning": "PID Q-learning",
}
_GAIN_SYMBOLS = {"kp": "K_P", "ki": "K_I", "kd": "K_D"}
_SYMBOLS = _GAIN_SYMBOLS | {
    "cost_limit": "limit",
    "discount": "γ",
    "algo.eta": "η",
    "algo.epsilon": "ε",
    "algo.reward_scale": "reward scale",
    LSTM_SIZE: f"{LSTM_NAME} size",
}
_SECTION_PREFIX = re.compile(rf"^(algo|env\.kwargs|env|{'|'.join(COMPONENT_KEYS)})\.")
_LAST_CYRILLIC_CHARACTER = "\u052f"


def escape_mathtext(text: str) -> str:
    """Escape dollar signs, which Matplotlib parses as math delimiters."""
    return text.replace("$", r"\$")


def get_display_width(text: str) -> int:
    """Return the width of `text` in terminal columns. East Asian wide characters take two."""
    return sum(2 if east_asian_width(character) in "WF" else 1 for character in text)


def format_key(key: str, mathtext: bool = False) -> str:
    """Return the symbol of the setting `key`, or its name without the section. `mathtext` formats it for Matplotlib."""
    name = _SYMBOLS.get(key) or _SECTION_PREFIX.sub("", key)
    if not mathtext:
        return name
    return f"${name}$" if key in _GAIN_SYMBOLS else escape_mathtext(name)


def format_keys(keys: Iterable[str], mathtext: bool = False) -> dict[str, str]:
    """Return each key's `format_key`. Keys whose short names collide keep their section."""
    names = {key: format_key(key, mathtext) for key in keys}
    counts = Counter(names.values())
    return {
        key: name if counts[name] == 1 else escape_mathtext(key) if mathtext else key for key, name in names.items()
    }


def get_display_name(algo: str) -> str:
    """Return the name that the literature uses for `algo`."""
    return ALGORITHMS[algo].display_name if algo in ALGORITHMS else _DISPLAY_NAMES.get(algo, algo)


def format_value(value: Any) -> str:
    """Return `value` as it is written in an override."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def format_display_settings(values: Mapping[str, Any]) -> str:
    """Return the plain text of `format_settings`, with the algo's display name as in a figure."""
    return format_settings({key: get_display_name(value) if key == "algo" else value for key, value in values.items()})


def format_settings(values: Mapping[str, Any], mathtext: bool = False) -> str:
    """Return a label such as "cpo, limit = 5". With `mathtext`, it is escaped and algos have their display names."""
    names, entries = format_keys(values, mathtext), []
    for key, value in values.items():
        if (key, value) == ("network", LSTM_NAME) and values.get(LSTM_SIZE):
            continue
        text = format_value(value)
        if mathtext:
            text = escape_mathtext(get_display_name(text) if key == "algo" else text)
        entries.append(text if key in NAME_KEYS else f"{names[key]} = {text}")
    label = ", ".join(entries)
    # Matplotlib applies neither font fallback nor text shaping to a string that contains math.
    if mathtext and max(label, default="") > _LAST_CYRILLIC_CHARACTER:
        return re.sub(r"\$(K_[PID])\$", r"\1", label)
    return label
