"""Merges config layers. A layer is a list of assignments, and a later layer overrides an earlier one.

The one merge rule is `Assignment.replaces`. What is specific to a setting is declared in the tables of this module.
"""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from cpid.control.settings import GAINS
from cpid.core.components import OBJECT_KEY, TARGET_KEY
from cpid.core.keys import set_nested_value

COMPONENT_GROUPS = ("multiplier", "update", "network", "logger")
SECTIONS = ("algo", "env", *COMPONENT_GROUPS)
"""The top-level keys whose entries are merged one by one. Any other value is replaced as a whole."""


class LayerSource(Enum):
    FAMILY = auto()
    GAIN_SET = auto()
    SAVED_RUN = auto()
    FILE = auto()
    OVERRIDE = auto()


DEFAULT_SOURCES = {LayerSource.FAMILY, LayerSource.GAIN_SET}
"""Assigning null to a key restores its value from these sources."""
INHERITED_SOURCES = {*DEFAULT_SOURCES, LayerSource.SAVED_RUN}
"""Settings from these sources are dropped if the chosen algo or env does not have them."""
NULLABLE_KEYS = {"algo.max_lambda", "algo.max_integral_error", "algo.max_kl"}
"""For these keys null is a value, and does not restore the default."""


class Replacement(NamedTuple):
    """The keys (None for all) that an assignment removes from earlier layers of these sources."""

    keys: Collection[str] | None
    sources: Collection[LayerSource]


_FAMILY_OR_SAVED_RUN = {LayerSource.FAMILY, LayerSource.SAVED_RUN}
REPLACEMENTS: dict[str, list[Replacement]] = {
    "gains": [Replacement(GAINS, {LayerSource.SAVED_RUN, LayerSource.FILE})],
    # Validation rejects these settings of the built-in components beside a custom one.
    "multiplier": [
        Replacement(None, {LayerSource.GAIN_SET}),
        Replacement(("gains", *GAINS), {*_FAMILY_OR_SAVED_RUN, LayerSource.FILE}),
        Replacement(("algo.predict", "algo.max_lambda", "algo.max_integral_error"), _FAMILY_OR_SAVED_RUN),
    ],
    "network": [Replacement(("algo.hidden_sizes", "algo.lstm_size"), _FAMILY_OR_SAVED_RUN)],
    "env.name": [Replacement(("env.family",), set(LayerSource))],
    # λ starts at the sum of the two, so an explicit initial_lambda must not have an implicit offset.
    "algo.initial_lambda": [Replacement(("algo.head_start",), _FAMILY_OR_SAVED_RUN)],
}
"""By the key or section whose non-null assignment triggers them."""
NULL_REPLACEMENTS = {"network": [Replacement(("algo.lstm_size",), {*_FAMILY_OR_SAVED_RUN, LayerSource.FILE})]}
"""By the key that an override sets to null. `network=lstm` is stored as an `algo` setting."""


@dataclass
class Assignment:
    key: str
    """A dotted key, such as `algo.clip`."""
    value: Any
    source: LayerSource
    choice: tuple[Any, ...] | None = None
    """Identifies the algo, env or component that the value was written for, if the layer names one."""

    def __post_init__(self) -> None:
        self.section = self.key.partition(".")[0]
        if self.value is not None:
            self.rules = REPLACEMENTS.get(self.key) or REPLACEMENTS.get(self.section, [])
        else:
            self.rules = NULL_REPLACEMENTS.get(self.key, []) if self.source is LayerSource.OVERRIDE else []

    def replaces_assignment(self, earlier: Assignment) -> bool:
        """Return whether this assignment removes `earlier`, which is from an earlier layer."""
        if self.section == earlier.section:
            if self.key == earlier.key:
                return self.value is not None or self.key in NULLABLE_KEYS or earlier.source not in DEFAULT_SOURCES
            if earlier.key.startswith(f"{self.key}.") or (self.choice and earlier.choice not in (None, self.choice)):
                return True
        return bool(self.rules) and any(
            earlier.source in sources and (keys is None or earlier.key in keys) for keys, sources in self.rules
        )


type Layer = list[Assignment]


def merge_layers(layers: Sequence[Layer]) -> Layer:
    """Return, in order, the assignments that no assignment retained from a later layer replaces."""
    merged: Layer = []
    for layer in reversed(layers):
        merged = [
            earlier for earlier in layer if not any(later.replaces_assignment(earlier) for later in merged)
        ] + merged
    return merged


def build_config(layer: Iterable[Assignment]) -> dict[str, Any]:
    """Return the nested config that the assignments of a merged layer define."""
    values: dict[str, Any] = {}
    for assignment in layer:
        # A key occurs twice only as a default followed by the null that restores it.
        values.setdefault(assignment.key, assignment.value)
    config: dict[str, Any] = {}
    for key, value in values.items():
        set_nested_value(config, key, copy.deepcopy(value) if isinstance(value, dict | list) else value)
    return config


def get_choice(section: Any) -> tuple[Any, ...] | None:
    """Return what identifies the algo, env or component that a config section names, or None if it names none."""
    if not isinstance(section, Mapping):
        return None
    choice = tuple(section.get(key) for key in ("name", "id", TARGET_KEY, OBJECT_KEY))
    return choice if any(choice) else None


def create_config_layer(config: Mapping[str, Any], source: LayerSource) -> Layer:
    """Return the layer for a nested config."""
    layer = []
    for key, value in config.items():
        if key in SECTIONS and isinstance(value, Mapping):
            choice = get_choice(value)
            layer += [Assignment(f"{key}.{name}", entry, source, choice) for name, entry in value.items()]
        else:
            layer.append(Assignment(str(key), value, source))
    return layer


def create_override_layer(overrides: Mapping[str, Any]) -> Layer:
    """Return the layer for values by dotted key. A new `_target_` discards the arguments of the previous one."""
    layer = []
    for key, value in overrides.items():
        section, _, name = key.partition(".")
        is_target = section in COMPONENT_GROUPS and name in (TARGET_KEY, OBJECT_KEY)
        if (is_target and value is None) or (key in COMPONENT_GROUPS and value == "none"):
            layer.append(Assignment(section, None, LayerSource.OVERRIDE))
        else:
            layer.append(Assignment(key, value, LayerSource.OVERRIDE, get_choice({name: value}) if is_target else None))
    return sorted(layer, key=lambda assignment: assignment.key.count("."))
