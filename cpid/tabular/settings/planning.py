"""Settings of `policy_iteration`, `vi` and `pid_vi`."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from cpid.core.settings import (
    ConfigModel,
    Fraction,
    FractionBelowOne,
    NonNegative,
    Number,
    Positive,
    PositiveInt,
    TrainingBudget,
    define_setting,
)
from cpid.tabular.planning.gain_rules import GAIN_NAMES, RULE_CONSTANTS, GainRule, get_initial_gains
from cpid.tabular.settings.base import Gain, ValueAlgoConfig, ValueConfig
from cpid.tabular.settings.environments import GarnetConfig
lazy from cpid.tabular.planning.trainers import make_trainer, validate_problem

_MAX_STATES_TO_LOG_ERROR = 10_000
_STUDY_ITERATIONS = 500


class PlanningAlgoConfig(ValueAlgoConfig):
    log_error: bool | None = define_setting(None, "Compute the `error` column. Default: up to 10,000 states.")


class PlanningConfig(ValueConfig):
    """The config of `algo=policy_iteration`, and the base of value iteration's."""

    algo: PlanningAlgoConfig
    discount: Fraction = define_setting(0.99, "γ. It may be 1 for an episodic problem.")
    tolerance: NonNegative | None = define_setting(
        None,
        "Stop at this error bound; 0 runs all the iterations. Default: 1e-6, times the largest value if that is "
        "below 1.",
    )
    max_iterations: PositiveInt = define_setting(100_000, "The iteration limit.")

    def create_trainer(self, thread_count: int) -> Any:
        return make_trainer(self, thread_count)

    def validate_inputs(self) -> None:
        validate_problem(self)

    @property
    def kind(self) -> str:
        return "planning"

    def get_budget(self) -> TrainingBudget:
        return TrainingBudget("iteration", self.max_iterations, "max_iterations", may_end_early=self.tolerance != 0)

    def should_log_error(self, state_count: int) -> bool:
        """Return whether to compute the error column on an MDP with `state_count` states."""
        return state_count <= _MAX_STATES_TO_LOG_ERROR if self.algo.log_error is None else self.algo.log_error


class ValueIterationAlgoConfig(PlanningAlgoConfig):
    instances: PositiveInt | None = define_setting(
        None, "Run on this many Garnets, seeded from `env.seed` up, in one job."
    )


class ValueIterationConfig(PlanningConfig):
    """The config of `algo=vi`, and the base of PID-VI's."""

    algo: ValueIterationAlgoConfig

    @model_validator(mode="after")
    def _resolve_defaults(self) -> Self:
        self._resolve_gains()
        self._validate_study()
        return self

    def _resolve_gains(self) -> None:
        pass

    def _validate_study(self) -> None:
        if self.algo.instances and (self.grid or not isinstance(self.env, GarnetConfig)):
            raise ValueError("algo.instances needs env=Garnet and no algo.grid")
        if self.is_study:
            if self.grid and self.gain_rule in (GainRule.AUTO, GainRule.ADAPTIVE):
                raise ValueError(f"algo.grid does not apply to gains={self.gain_rule}; try gains=fixed")
            if self.tolerance or self.algo.log_error is False:
                raise ValueError(
                    "algo.grid and algo.instances log the error up to max_iterations; "
                    "remove tolerance and algo.log_error"
                )
            self.tolerance = 0.0
            if "max_iterations" not in self.model_fields_set:
                self.max_iterations = _STUDY_ITERATIONS

    @property
    def grid(self) -> dict[str, tuple[float, float, int]]:
        """The first value, last value and count of each gain that the job varies."""
        return {}

    @property
    def is_study(self) -> bool:
        return bool(self.grid or self.algo.instances)

    @property
    def has_linear_dynamics(self) -> bool:
        has_constant_gains = self.gain_rule in (GainRule.FIXED, GainRule.REVERSIBLE)
        return self.task == "evaluation" and has_constant_gains and self.discount < 1

    @property
    def kind(self) -> str:
        return "study" if self.is_study else "planning"

    def get_budget(self) -> TrainingBudget:
        if self.is_study:
            return TrainingBudget(
                "case", self.algo.instances or math.prod(axis[2] for axis in self.grid.values()), None
            )
        return super().get_budget()

    @property
    def gain_rule(self) -> GainRule:
        return GainRule.FIXED

    def get_controller_constants(self) -> dict[str, float]:
        """Return those of alpha, beta, eta and epsilon that are set."""
        return self.algo.model_dump(include=set(PidViControllerConfig.model_fields), exclude_none=True)


class PidViControllerConfig(ConfigModel):
    """A constant that the gain rule does not use stays None."""

    alpha: Number | None = define_setting(None, "α, the integrator's input weight. Default: 0.05.")
    beta: FractionBelowOne | None = define_setting(None, "β, the integrator's decay factor. Default: 0.95.")
    eta: Positive | None = define_setting(None, "η, the step size of gain adaptation. Default: 0.05.")
    epsilon: Positive | None = define_setting(
        None, "ε, which keeps gain adaptation's denominator above 0. Default: 1e-20."
    )


class PidViAlgoConfig(PidViControllerConfig, ValueIterationAlgoConfig):
    grid: dict[Literal["kp", "ki", "kd"], tuple[Gain, Gain, Annotated[PositiveInt, Field(le=1000)]]] | None = (
        define_setting(
            None,
            "One or two gains to vary inside one job, each as first value, last and count: `{kp:[0.8,1.25,100]}`. "
            f"`max_iterations` is then {_STUDY_ITERATIONS} unless given.",
        )
    )


class PidViConfig(ValueIterationConfig):
    """The config of `algo=pid_vi`."""

    algo: PidViAlgoConfig
    gains: str | None = define_setting(
        None, "`fixed`, `adaptive`, `reversible` or `auto`. Default: `fixed` if a gain is given, else `auto`."
    )
    kp: Gain | None = define_setting(None, "Proportional gain, or its initial value. Default: 1.")
    ki: Gain | None = define_setting(None, "Integral gain. Default: 0.")
    kd: Gain | None = define_setting(None, "Derivative gain. Default: 0.")

    def _resolve_gains(self) -> None:
        if len(self.grid) > 2:
            raise ValueError("algo.grid takes one or two gains; sweep the third with -m")
        given_gains = list(self.model_dump(include=set(GAIN_NAMES), exclude_none=True))
        if conflicts := [name for name in self.grid if name in given_gains]:
            raise ValueError(f"{conflicts[0]} is also in algo.grid; remove one of the two")
        self.gains = self.gains or (GainRule.FIXED if given_gains or self.grid else GainRule.AUTO).value
        if self.gains not in GainRule:
            raise ValueError(f"gains={self.gains} does not apply to algo=pid_vi; try {', '.join(GainRule)}")
        rule = self.gain_rule
        if unused := [name for name in self.get_controller_constants() if name not in RULE_CONSTANTS[rule]]:
            raise ValueError(f"algo.{unused[0]} does not apply to gains={rule}; try gains=adaptive")
        self.algo.set_defaults(RULE_CONSTANTS[rule])
        if rule is not GainRule.AUTO:
            defaults = zip(GAIN_NAMES, get_initial_gains(rule, self.discount), strict=True)
            self.set_defaults({name: gain for name, gain in defaults if name not in self.grid})
        elif given_gains:
            raise ValueError(f"gains=auto chooses {given_gains[0]} itself; remove one of the two")

    @property
    def grid(self) -> dict[str, tuple[float, float, int]]:
        return {str(name): axis for name, axis in (self.algo.grid or {}).items()}

    @property
    def gain_rule(self) -> GainRule:
        return GainRule(str(self.gains))

    @property
    def initial_gains(self) -> tuple[float, ...]:
        return self.kp or 0.0, self.ki or 0.0, self.kd or 0.0
