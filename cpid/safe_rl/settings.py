"""The top-level and `env` settings of a deep RL run. `registry.py` names each `algo` section."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, create_model, field_validator, model_validator

from cpid.control.settings import MultiplierSettings
from cpid.core.errors import suggest_name
from cpid.core.settings import (
    CoercedStr,
    ComponentConfig,
    Fraction,
    FractionBelowOne,
    NonNegative,
    PositiveInt,
    Settings,
    TrainingBudget,
    define_setting,
    to_absolute_path,
)
from cpid.envs import catalog, task_overrides
from cpid.safe_rl.config import ConstrainedConfig, CostMeasure, DeepRlConfig, LagrangianConfig, define_family_setting
from cpid.safe_rl.env_config import BuiltinEnvConfig, CustomEnvConfig
from cpid.safe_rl.on_policy.config import OnPolicyConfig
from cpid.safe_rl.registry import ALGORITHMS
from cpid.safe_rl.updates.ppo import PpoConfig
lazy from cpid.safe_rl.factories import validate_components
lazy from cpid.safe_rl.trainer import DeepRlTrainer

_CostName = Annotated[str, Field(pattern=r"^\w+$")]
Limits = Annotated[
    Annotated[NonNegative, Tag("one")] | Annotated[dict[_CostName, NonNegative], Field(min_length=1), Tag("several")],
    Discriminator(lambda value: "several" if isinstance(value, dict) else "one"),
]

DEFAULT_COST_LIMIT = 25.0


class DeepRlSettings(Settings):
    algo: DeepRlConfig
    discount: Fraction = define_family_setting("γ. At 1, values are not bootstrapped past a time limit.")
    total_steps: PositiveInt = define_family_setting("Steps to train for, rounded up to a multiple of `num_envs`.")
    cost_limit: Limits = define_setting(
        DEFAULT_COST_LIMIT,
        "d, the limit on the episode cost, or limits by name: `{hazards:10,gremlins:5}`. `ppo` only reports.",
    )
    cost_measure: Literal["mean", "chance", "cvar"] = define_setting(
        "mean", "What is limited: the `mean`, or [the tail](evaluation.md#limits-on-the-tail) by `chance` or `cvar`."
    )
    risk_level: Annotated[FractionBelowOne, Field(gt=0)] | None = define_setting(
        None, "α: the fraction of episodes that may exceed the limit under `chance`, or that `cvar` averages."
    )
    engine: Literal["fast", "official"] | None = define_setting(
        None, "`fast` or `official`. Default: `fast` if it has the task."
    )
    num_envs: Annotated[PositiveInt, Field(le=1_000_000)] = define_family_setting("Parallel envs, up to a million.")
    device: str = define_setting(
        "cpu", "Where the networks learn: `cpu`, `cuda` or `cuda:N`. The envs stay on the CPU."
    )
    update: ComponentConfig | None = define_setting(None, "Your own update rule: `update._target_` and its arguments.")
    network: ComponentConfig | None = define_setting(None, "Your own network: `network._target_` and its arguments.")
    init: Annotated[CoercedStr, AfterValidator(to_absolute_path)] | None = define_setting(
        None, "A run or snapshot whose networks and normalizer this run starts from."
    )
    snapshot_every: PositiveInt | None = define_setting(
        None, "Keep the policy under `snapshots/` after every so many steps."
    )

    @field_validator("device")
    @classmethod
    def _validate_device(cls, name: str) -> str:
        if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name):
            raise ValueError("must be cpu, cuda, or cuda:N for the GPU with that number")
        return name

    @model_validator(mode="after")
    def _validate_components(self) -> Self:
        spec = ALGORITHMS[self.algo.name]
        if self.update and not spec.accepts_custom_update_rule:
            raise ValueError(
                f"algo={self.algo.name} is an update rule itself; give yours to algo=ppo or pid_lagrangian"
            )
        values = self.algo.model_dump()
        # SAC's critics keep the default network.
        network_keys = ["hidden_sizes", "activation", "lstm_size"] if isinstance(self.algo, OnPolicyConfig) else []
        for role, names in (("update", ["clip"]), ("network", network_keys)):
            for name in names if getattr(self, role) else ():
                if values[name] != PpoConfig.model_fields[name].default:
                    raise ValueError(f"algo.{name} does not reach your own {role}; try {role}.{name}")
        if len(self.limits) > 1 and not spec.supports_multiple_constraints:
            raise ValueError(f"algo={self.algo.name} takes only one constraint; give one cost_limit, or try algo=p3o")
        return self

    @model_validator(mode="after")
    def _validate_env(self) -> Self:
        name = self.env.name
        if isinstance(self.env, CustomEnvConfig):
            if self.engine:
                raise ValueError("engine is for the Safety-Gymnasium tasks; drop it")
            if self.algo.action_repeat > 1:
                raise ValueError("algo.action_repeat is for the Safety-Gymnasium tasks; repeat actions in your env")
        else:
            self.engine = catalog.choose_engine(name, self.engine)  # type: ignore[assignment]
            assert isinstance(self.env, BuiltinEnvConfig)
            # Only what differs from the task's own values is a setting.
            overrides = task_overrides.validate_overrides(name, self.env.overrides, self.engine)
            self.env = self.env.model_copy(update=dict.fromkeys(task_overrides.OVERRIDE_KEYS) | overrides)
            if self.engine == "fast" and self.env.python:
                raise ValueError("env.python is for the official engine; add engine=official")
            for cost in filter(None, self.limits):
                if cost not in (known := catalog.get_cost_names(name)):
                    hint = suggest_name(cost, known) or f"; it has {', '.join(known) or 'no named costs'}"
                    raise ValueError(f"cost_limit: {name} has no cost named {cost}{hint}")
        if reserved := [
            cost
            for cost in self.limits
            if cost.startswith(("limit", "excess", "interval", "slack", "critic_loss", "critic_bias", "explained"))
        ]:
            raise ValueError(f"cost_limit: cpid uses cost_{reserved[0]} for a result of its own; rename that cost")
        if isinstance(self.cost_limit, dict) and isinstance(self.algo, LagrangianConfig) and self.algo.limit_changes:
            raise ValueError("algo.limit_changes needs a single cost_limit")
        return self

    @model_validator(mode="after")
    def _validate_cost_measure(self) -> Self:
        if self.cost_measure == CostMeasure.MEAN:
            if self.risk_level is not None:
                raise ValueError("risk_level is for a limit on the tail; add cost_measure=chance or cost_measure=cvar")
        elif self.risk_level is None:
            raise ValueError(f"cost_measure={self.cost_measure} needs a fraction of the episodes; add risk_level=0.1")
        elif isinstance(self.algo, LagrangianConfig) and self.algo.limit_changes:
            raise ValueError("algo.limit_changes needs cost_measure=mean")
        elif name := next((name for name in self.limits if f"cvar_{name}" in self.limits), None):
            raise ValueError(f"cost_limit: cpid uses cost_cvar_{name} for the CVaR of {name}; rename cvar_{name}")
        return self

    @property
    def observes_accumulated_cost(self) -> bool:
        """Whether the networks' inputs include each cost that the episode has accumulated."""
        return self.cost_measure != CostMeasure.MEAN and isinstance(self.algo, ConstrainedConfig)

    @property
    def limits(self) -> dict[str, float]:
        """Each constraint's limit by its cost's name, which is empty for the env's total cost."""
        return self.cost_limit if isinstance(self.cost_limit, dict) else {"": self.cost_limit}

    @property
    def task_name(self) -> str:
        """The env's name, with what has been changed in it."""
        return (
            task_overrides.format_task_label(self.env.name, self.env.overrides)
            if isinstance(self.env, BuiltinEnvConfig)
            else self.env.name
        )

    def create_trainer(self, thread_count: int) -> Any:
        return DeepRlTrainer(self, thread_count)

    def validate_inputs(self) -> None:
        if isinstance(self.env, CustomEnvConfig) or self.update or self.network or self.has_custom_multiplier:
            validate_components(self)

    @property
    def has_custom_multiplier(self) -> bool:
        return isinstance(self, MultiplierSettings) and self.multiplier is not None

    @property
    def kind(self) -> str:
        return "deep"

    def get_budget(self) -> TrainingBudget:
        return TrainingBudget("steps", self.total_steps, "total_steps")


class LagrangianSettings(DeepRlSettings, MultiplierSettings):
    algo: LagrangianConfig  # type: ignore[assignment]


ALGOS: dict[str, type[Settings]] = {
    name: create_model(
        spec.config_class.__name__.replace("Config", "Settings"),
        __base__=LagrangianSettings if issubclass(spec.config_class, LagrangianConfig) else DeepRlSettings,
        algo=spec.config_class,
    )
    for name, spec in ALGORITHMS.items()
}
"""The settings class of each deep algorithm, by the name that users type."""
