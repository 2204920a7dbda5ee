"""Settings of the PID multiplier."""

from typing import Any, Self

from pydantic import model_validator

from cpid.control.constraint import Constraint
from cpid.control.pid import PIDMultiplier, PredictivePID
from cpid.core.settings import (
    ComponentConfig,
    ConfigModel,
    FractionBelowOne,
    NonNegative,
    NonNegativeInt,
    Positive,
    PositiveInt,
    Settings,
    define_setting,
)

GAINS = ("kp", "ki", "kd")


class IntegralControlConfig(ConfigModel):
    """The `algo` settings of any multiplier."""

    clamp_integral: bool = define_setting(True, "Keep the integral at or above 0; false gives the literal sum.")
    initial_lambda: NonNegative = define_setting(0.0, "Initial value of the integral.")
    max_lambda: Positive | None = define_setting(None, "Cap on λ and on the integral.")
    max_integral_error: Positive | None = define_setting(
        None, "The integral takes an error of at most this multiple of the limit; null lifts the cap."
    )
    limit_changes: list[tuple[NonNegativeInt, NonNegative]] = define_setting(
        [], "Pairs of a step, or a finite MDP's iteration, and the limit from then on: `[[5e6,35]]`."
    )


class PidControlConfig(IntegralControlConfig):
    p_smoothing: FractionBelowOne = define_setting(0.0, "a_P, the decay of the moving average that P acts on.")
    d_smoothing: FractionBelowOne = define_setting(0.0, "a_D, the same for D.")
    d_delay: PositiveInt = define_setting(1, "n, the iterations over which D takes its difference.")


class MultiplierSettings(Settings):
    """The gains' defaults come from `conf/gains/`. Under a user's own rule they are all None."""

    multiplier: ComponentConfig | None = define_setting(
        None, "Your own multiplier rule: `multiplier._target_` and its arguments."
    )
    gains: str | None = define_setting(
        None, "A named set of gains from `conf/gains/`. Default: `pi` under PID, `slow_i` for `cup`, else `i`."
    )
    kp: NonNegative | None = define_setting(None, "K_P; docs/methods.md gives its unit. Default: from `gains`.")
    ki: NonNegative | None = define_setting(None, "K_I, per iteration. Default: from `gains`.")
    kd: NonNegative | None = define_setting(None, "K_D. Default: from `gains`.")

    @model_validator(mode="after")
    def _validate_gains(self) -> Self:
        if self.multiplier:
            defaults = PidControlConfig().model_dump()
            unused = [name for name in ("gains", *GAINS) if getattr(self, name) is not None]
            unused += [
                f"algo.{name}" for name, value in self._get_controller_options().items() if value != defaults[name]
            ]
            unused += ["algo.predict"] * self.algo.model_dump().get("predict", False)
            if unused:
                raise ValueError(f"{unused[0]} is a setting of the PID rule, which your multiplier replaces; drop it")
            return self
        self.set_defaults(dict.fromkeys(GAINS, 0.0))
        if self.gains in ("fixed", "adaptive", "reversible", "auto"):
            raise ValueError(f"gains={self.gains} is a rule of pid_vi; try gains=pi")
        if not isinstance(self.algo, PidControlConfig) and (self.kp or self.kd):
            alternatives = {"trpo_lagrangian": "trpo_pid", "sac_lagrangian": "sac_pid"}
            alternative = alternatives.get(self.algo.name, "pid_lagrangian")
            raise ValueError(
                f"algo={self.algo.name} has only ki, but got kp={self.kp} and kd={self.kd}; try algo={alternative}"
            )
        return self

    def _get_controller_options(self) -> dict[str, Any]:
        return self.algo.model_dump(include=set(PidControlConfig.model_fields))

    def create_constraint(
        self, limit: float, scale: float, predict: bool = False, head_start: float = 0.0
    ) -> Constraint:
        """Return the constraint on `limit`, with the user's rule or with the PID rule's gains times `scale`."""
        if part := self.get_component("multiplier"):
            return Constraint(part.build_component(["update"], cost_limit=limit), limit, str(part), head_start)
        control = self._get_controller_options()
        control["limit_schedule"] = dict(control.pop("limit_changes"))
        gains = {name: scale * getattr(self, name) for name in GAINS}
        rule_class = PredictivePID if predict and self.kp else PIDMultiplier
        return Constraint(rule_class(cost_limit=limit, **gains, **control), limit, head_start=head_start)
