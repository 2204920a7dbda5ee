"""The conditions of an evaluation: overrides of a run's env and limits, which leave its policy as it is."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cpid.config import validation
from cpid.config.input_digests import compute_function_digests
from cpid.config.python_arguments import compose_settings, describe_functions
from cpid.core.errors import UserError, suggest_name
from cpid.core.keys import map_strings, set_nested_value
from cpid.core.secrets import defer_secrets
from cpid.safe_rl.env_config import FunctionEnvConfig
from cpid.safe_rl.settings import DeepRlSettings
lazy from cpid.config.overrides import MAX_JOBS, parse_overrides

type Condition = dict[str, Any]
"""Values by dotted key."""

_CONDITION_KEYS = ("env", "engine", "cost_limit", "cost_measure", "risk_level")


def parse_conditions(arguments: Iterable[str]) -> list[Condition]:
    """Return each combination of the values in the `KEY=VALUE` `arguments`. No arguments give one empty condition."""
    choices = parse_overrides(arguments) if (arguments := list(arguments)) else {}
    for key, values in choices.items():
        if key.partition(".")[0] not in _CONDITION_KEYS:
            hint = suggest_name(key, _CONDITION_KEYS) or (f"; write env.kwargs.{key} for an argument of your env")
            hint = "; use --seed, or seed= in cpid.evaluate" if key == "seed" else hint
            raise UserError(f"an evaluation can change env.NAME, {', '.join(_CONDITION_KEYS)}, but not {key}{hint}")
        for value in values:
            map_strings(_reject_interpolation, value, key)
    if choices and math.prod(map(len, choices.values())) > MAX_JOBS:
        raise UserError(f"an evaluation may have at most {MAX_JOBS:,} combinations of settings")
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def _reject_interpolation(key: str, text: str) -> None:
    if "${" in text and defer_secrets(key, text) == text:
        raise UserError(f"{key}={text}: an evaluation resolves no interpolation but a secret's; give the value")


def apply_condition(
    stored: DeepRlSettings,
    condition: Mapping[str, Any],
    env_function: Callable[..., Any] | None = None,
    config_dir: str | os.PathLike[str] | None = None,
) -> DeepRlSettings:
    """Return the `stored` settings under `condition`. `env_function`, or the condition's `env`, replaces the env."""
    config, values = stored.to_config(), dict(condition)
    if env_function or "env" in values:
        config["algo"]["action_repeat"] = 1  # Only training repeats actions, and a user's env rejects the setting.
    if env_function:
        section = config["env"] if isinstance(stored.env, FunctionEnvConfig) else {}
        config |= {"env": section | describe_functions({"env": env_function})["env"], "engine": None}
        config["input_digests"] = compute_function_digests({"env": env_function})
    elif "env" in values:
        env_values = {key: values.pop(key) for key in condition if key.partition(".")[0] in ("env", "engine")}
        composed = compose_env_settings(env_values, None, config_dir).to_config()
        config |= {"env": composed["env"], "engine": composed["engine"]}
    elif isinstance(stored.env, FunctionEnvConfig):
        raise UserError(
            f"this run's env was the Python function {stored.env.function}, which is not stored; "
            "evaluate it with cpid.evaluate(DIR, env=FUNCTION)"
        )
    if values.get("engine", stored.engine) != stored.engine:
        config["env"].pop("python", None)
    if values.get("cost_measure") == "mean":
        config["risk_level"] = None
    if any(key.startswith(("cost_limit", "cost_measure")) for key in values):
        config["algo"].pop("limit_changes", None)
    for key in sorted(values, key=lambda key: key.count(".")):
        set_nested_value(config, key, values[key])
    return _require_deep(validation.parse_stored_config(config), env_function)


def compose_env_settings(
    condition: Mapping[str, Any], env_function: Callable[..., Any] | None, config_dir: str | os.PathLike[str] | None
) -> DeepRlSettings:
    """Return settings with the env and the limits of `condition`, under an algorithm that requires no cost."""
    values = describe_functions({"env": env_function} if env_function else {}) | {"algo": "ppo", **condition}
    if isinstance(name := values["env"], str) and name != "Gym" and name in validation.TABULAR_ENVS:
        raise UserError(
            f"env={name} is a finite MDP, whose runs have exact results; an evaluation needs a simulated env"
        )
    return _require_deep(compose_settings(values, (), config_dir), env_function)


def _require_deep(settings: Any, env_function: Callable[..., Any] | None) -> DeepRlSettings:
    assert isinstance(settings, DeepRlSettings)
    return settings.attach_functions({"env": env_function} if env_function else {})
