"""Validates a composed config as typed settings. An error names the invalid key and suggests a correction."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from cpid.core.errors import UserError, convert_system_exit, suggest_name
from cpid.core.secrets import resolve_references
from cpid.core.settings import INPUT_DIGESTS, ConfigModel, NamedConfig, Settings
from cpid.envs import catalog
from cpid.runs.loggers import get_logger_factory
from cpid.runs.run_directory import read_policy_state
from cpid.safe_rl import settings as deep
from cpid.safe_rl.env_config import BuiltinEnvConfig, FunctionEnvConfig, GymEnvConfig
from cpid.tabular import settings as tabular
lazy from cpid.safe_rl.algorithm import find_device

DEEP_ALGOS, TABULAR_ALGOS, TABULAR_ENVS = deep.ALGOS, tabular.ALGOS, tabular.ENVS
FUNCTION_ENV_NAME = "Function"
"""The `env.name` of an env factory passed to `cpid.train`."""
CUSTOM_ENVS: dict[str, type[NamedConfig]] = {"Gym": GymEnvConfig, FUNCTION_ENV_NAME: FunctionEnvConfig}
_ARCHITECTURE_KEYS = {"hidden_sizes", "activation", "lidar_power", "lstm_size"}


def get_model_classes(config: Mapping[str, Any]) -> tuple[type[Settings], type[NamedConfig]]:
    """Return the classes of a config's settings and of its `env` section."""
    for section in ("algo", "env"):
        if not isinstance(config.get(section), Mapping) or "name" not in config[section]:
            raise UserError(
                f"{section}.name is missing; choose one as {section}=NAME, or give it in your {section} file"
            )
    algo, env = str(config["algo"]["name"]), normalize_env_name(str(config["env"]["name"]))
    if algo not in DEEP_ALGOS | TABULAR_ALGOS:
        raise UserError(f"unknown algo {algo}{suggest_name(algo, DEEP_ALGOS | TABULAR_ALGOS)}")
    algos = TABULAR_ALGOS if env in TABULAR_ENVS and (env != "Gym" or algo not in DEEP_ALGOS) else DEEP_ALGOS
    if algo not in algos:
        env_type, example = ("a simulated", "SafetyPointGoal1") if algo in DEEP_ALGOS else ("a tabular", "ChainWalk")
        raise UserError(f"algo={algo} needs {env_type} env, got {env}; try env={example}")
    return algos[algo], TABULAR_ENVS[env] if algos is TABULAR_ALGOS else CUSTOM_ENVS.get(env, BuiltinEnvConfig)


def validate_config(config: Mapping[str, Any]) -> Settings:
    """Return the validated settings of a composed config, with defaults filled in. A top-level null is ignored."""
    model, env_model = get_model_classes(config)
    values = {key: value for key, value in config.items() if value is not None}
    env = normalize_env_name(str(values["env"]["name"]))
    values["env"] = _validate_section(env_model, {**values["env"], "name": env}, f"env={env}", "env.")
    return _validate_section(model, values, f"algo={values['algo']['name']}")


def parse_stored_config(config: Mapping[str, Any]) -> Settings:
    """Return the settings of a run's stored config. This imports nothing that they name."""
    return validate_config({key: value for key, value in config.items() if key != "kind"})


def is_setting_applicable(key: str, model: type[Settings], env_model: type[NamedConfig]) -> bool:
    """Return whether the dotted `key` is a setting of these classes. Raise if it is a setting of no algo or env."""
    section = key.partition(".")[0]
    name = key if section in ("algo", "env") else section
    if name in get_fields(model) or name in get_fields(env_model, "env."):
        return True
    if name not in (known_keys := list_setting_keys()):
        raise UserError(
            f"a family, gains or saved config has an unknown setting {name}{suggest_name(name, known_keys)}"
        )
    return False


@cache
def list_setting_keys() -> set[str]:
    """Return the dotted key of every setting of any algo or env."""
    names = {name for model in (*DEEP_ALGOS.values(), *TABULAR_ALGOS.values()) for name in get_fields(model)}
    return names.union(
        *(get_fields(model, "env.") for model in (*TABULAR_ENVS.values(), BuiltinEnvConfig, GymEnvConfig))
    )


def normalize_env_name(name: str) -> str:
    """Return the canonical form of an env's `name`, or raise if it is unknown."""
    return name if name in TABULAR_ENVS | CUSTOM_ENVS else catalog.resolve_task_name(name, others=TABULAR_ENVS)


def check_inputs(settings: Settings, is_new: bool = True) -> None:
    """Raise if a file, env or component that `settings` names is invalid. `is_new` also checks `logger` and `init`."""
    if isinstance(settings.env, FunctionEnvConfig):
        settings.get_function("env")
    check_secrets(settings)
    with convert_system_exit():
        settings.resolve_secrets().validate_inputs()
        if settings.logger and is_new:
            get_logger_factory(settings.logger)
    if is_new and isinstance(settings, deep.DeepRlSettings) and settings.init:
        architecture = settings.algo.model_dump(include=_ARCHITECTURE_KEYS)
        for name, value in get_architecture_settings(read_policy_state(Path(settings.init))[0]).items():
            if value != architecture.get(name):
                raise UserError(f"init={settings.init} has algo.{name}={value}; drop that override")


def get_architecture_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `algo` settings that define the network architecture in a stored run's `config`."""
    return parse_stored_config(config).algo.model_dump(include=_ARCHITECTURE_KEYS)


def check_secrets(settings: Settings) -> None:
    """Raise if an environment variable that holds a secret of `settings` is not set."""
    settings.resolve_secrets()
    resolve_references(settings.logger, "logger")


def check_device(settings: Settings) -> None:
    """Raise if `settings.device` is unavailable. It is a separate check because a cluster's login node has no GPU."""
    if isinstance(settings, deep.DeepRlSettings) and settings.device != "cpu":
        find_device(settings.device)


@cache
def get_fields(model: type[ConfigModel], prefix: str = "") -> dict[str, FieldInfo]:
    """Return every setting in `model` by its dotted name."""
    result: dict[str, FieldInfo] = {}
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, ConfigModel):
            result |= get_fields(field.annotation, f"{name}.")
        elif name != INPUT_DIGESTS:
            result[prefix + name] = field
    return result


def _validate_section[Model: ConfigModel](
    model: type[Model], values: Mapping[str, Any], selection: str, prefix: str = ""
) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        valid_keys = list(get_fields(model, prefix))
        lines = dict.fromkeys(
            _format_field_error(error_details, valid_keys, selection, prefix) for error_details in error.errors()
        )
        raise UserError("\n".join(lines)) from None


def _format_field_error(error_details: Mapping[str, Any], valid_keys: list[str], selection: str, prefix: str) -> str:
    location = prefix + ".".join(map(str, error_details["loc"]))
    if error_details["type"] == "extra_forbidden":
        return _format_unknown_key_error(location, valid_keys, selection)
    reason = error_details["msg"].removeprefix("Value error, ").replace("Input should", "must")
    key = next((key for key in valid_keys if f"{location}.".startswith(f"{key}.")), None)
    if error_details["type"] == "missing" and key == location:
        return f"{selection} needs {key}=..."
    return f"{key}={error_details['input']}: {reason}" if key else reason


def _format_unknown_key_error(key: str, valid_keys: list[str], selection: str) -> str:
    candidates = [
        f"algo={name}" for name, model in (*DEEP_ALGOS.items(), *TABULAR_ALGOS.items()) if key in get_fields(model)
    ]
    # Suggest first the algos that have the most settings in common with the chosen one.
    distances = {
        f"algo={name}": len(get_fields(model).keys() ^ set(valid_keys))
        for name, model in (TABULAR_ALGOS | DEEP_ALGOS).items()
    }
    candidates.sort(key=distances.__getitem__)
    candidates += [f"env={name}" for name, model in TABULAR_ENVS.items() if key in get_fields(model, "env.")]
    if candidates:
        alternatives = [name for name in dict.fromkeys(candidates) if name != selection]
        return f"{key} does not apply to {selection} here; drop it" + (
            f", or try {' or '.join(alternatives[:3])}" if alternatives else ""
        )
    same_name_keys = [name for name in valid_keys if name.split(".")[-1] == key.split(".")[-1]]
    return f"unknown setting {key}" + (
        f"; did you mean {same_name_keys[0]}?" if same_name_keys else suggest_name(key, valid_keys)
    )
