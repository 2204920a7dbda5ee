"""The `env` settings of a deep RL run."""

from typing import Annotated, Any, Self

from pydantic import Field, create_model, field_validator, model_validator

from cpid.core.errors import suggest_name
from cpid.core.settings import CoercedStr, Gym, NamedConfig, PositiveInt, define_setting
from cpid.envs import catalog, task_overrides


class SimulatedEnvConfig(NamedConfig):
    # An empty list is not stored, so that it compares equal to a config from before the setting existed.
    info_keys: list[Annotated[CoercedStr, Field(min_length=1)]] = Field(
        [],
        description="Keys of a step's `info` whose episode sums are logged and evaluated, as `info_KEY`.",
        exclude_if=lambda keys: not keys,
    )

    @field_validator("info_keys")
    @classmethod
    def _validate_unique_columns(cls, keys: list[str]) -> list[str]:
        if len({*keys, *(f"{key}_interval" for key in keys)}) < 2 * len(keys):
            raise ValueError("must not repeat a key, or have both KEY and KEY_interval")
        return keys


_OVERRIDE_FIELDS: dict[str, Any] = dict.fromkeys(
    task_overrides.OVERRIDE_KEYS, (Any, Field(None, exclude_if=lambda value: value is None))
)
_TaskOverrides: Any = create_model("TaskOverrides", __base__=SimulatedEnvConfig, **_OVERRIDE_FIELDS)


class BuiltinEnvConfig(_TaskOverrides):
    """A task, with a setting for each thing in it that can be changed."""

    python: str | None = define_setting(
        None, "An interpreter with safety-gymnasium 1.0.0, for the official engine. Default: uv makes one."
    )

    @model_validator(mode="after")
    def _validate_info_keys(self) -> Self:
        known_keys = ["cost", *(f"cost_{name}" for name in catalog.get_cost_names(self.name))]
        if key := next((key for key in self.info_keys if key not in known_keys), None):
            hint = suggest_name(key, known_keys) or f"; it has {', '.join(known_keys)}"
            raise ValueError(f"env.info_keys: the info of {self.name} has no key {key}{hint}")
        return self

    @property
    def overrides(self) -> dict[str, float]:
        return self.model_dump(include=set(task_overrides.OVERRIDE_KEYS))


class CustomEnvConfig(SimulatedEnvConfig):
    max_episode_steps: PositiveInt | None = define_setting(None, "The time limit. Default: the registered one.")
    subprocesses: bool = define_setting(False, "Give each copy a process, which pays if a step takes over 0.2 ms.")
    cost_key: Annotated[CoercedStr, Field(min_length=1)] = define_setting(
        "cost", "The key of a step's `info` that holds its cost."
    )


class GymEnvConfig(CustomEnvConfig, Gym):
    """`env=Gym` under PPO, which steps the env where the tabular methods read its table."""


class FunctionEnvConfig(CustomEnvConfig):
    """An env that a function makes, in `cpid.train`. Only the function's name is a setting."""

    function: str
    kwargs: dict[str, Any] = Field(default_factory=dict)
