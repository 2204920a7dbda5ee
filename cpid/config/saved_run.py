"""Decides which settings of a repeated saved run carry over to a new algo, env, gain set, component or engine.

A saved config does not record which values were given and which were defaults. A value counts as a change, and carries
over, if it differs from the default under the saved run's own algo and env.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from cpid.config import validation
from cpid.config.layers import get_choice
from cpid.control.settings import GAINS, MultiplierSettings
from cpid.core.errors import UserError
from cpid.core.keys import get_nested_value, set_nested_value
from cpid.core.settings import Settings

type Resolver = Callable[[dict[str, Any]], Settings]
"""Composes the settings that result from a nested config of changes."""

_COMPONENTS = ("multiplier", "update", "network")
_REQUIRED_CHANGES = ("cost_limit", "discount")
"""These define the problem, so a value that the new selection rejects is an error instead of being dropped."""


def get_selection(config: Mapping[str, Any]) -> list[Any]:
    """Return the values in `config` that determine the defaults of other settings."""
    selection = [get_nested_value(config, key) for key in ("gains", "engine", "init", "env.family")]
    return selection + [get_choice(config.get(section)) for section in ("algo", "env", *_COMPONENTS)]


def find_changes(saved_config: Mapping[str, Any], resolve: Resolver) -> dict[str, Any]:
    """Return the saved values outside `env` that differ from their defaults, by dotted key."""
    # The defaults of each stage may depend on the values of the stages before it.
    first_stages, gain_stages = [("engine",), ("init", *_COMPONENTS)], [("gains",), GAINS]
    staged_keys = {"algo", "env"}.union(*first_stages, *gain_stages)
    top_level_keys = [key for key in saved_config if key not in staged_keys]
    algo_keys = [f"algo.{name}" for name in saved_config["algo"] if name != "name"]
    changes: dict[str, Any] = {}
    # `algo_keys` comes twice because a change to one `algo` setting can alter the default of another.
    for keys in (*first_stages, top_level_keys, *gain_stages, algo_keys, algo_keys):
        defaults = {}
        with suppress(UserError):  # Without valid defaults to compare with, every value counts as a change.
            defaults = resolve(_nest_values(changes)).to_config()
        saved_values = {key: get_nested_value(saved_config, key) for key in keys}
        changes |= {key: value for key, value in saved_values.items() if value != get_nested_value(defaults, key)}
    return changes


def apply_valid_changes(
    changes: Mapping[str, Any], saved_config: Mapping[str, Any], model: type[Settings], resolve: Resolver
) -> Settings:
    """Return the settings with each of `changes` that is valid under the new selection, whose class is `model`."""
    if issubclass(model, MultiplierSettings) != issubclass(
        validation.get_model_classes(saved_config)[0], MultiplierSettings
    ):
        # The gains of a multiplier and those of a value iteration are unrelated quantities.
        changes = {key: value for key, value in changes.items() if key not in ("gains", *GAINS)}
    with suppress(UserError):
        return resolve(_nest_values(changes))
    accepted = {key: changes[key] for key in _REQUIRED_CHANGES if key in changes}
    # The second pass accepts changes that are valid only together with a later one.
    for key in [*changes, *changes]:
        with suppress(UserError):
            resolve(_nest_values(accepted | {key: changes[key]}))
            accepted[key] = changes[key]
    return resolve(_nest_values(accepted))


def _nest_values(values: Mapping[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for key, value in values.items():
        set_nested_value(config, key, value)
    return config
