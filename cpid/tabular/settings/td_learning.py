"""Settings of `td`, `q_learning`, `pid_td` and `pid_q_learning`."""

import math
from functools import cache
from importlib import resources
from typing import Any, Self

import numpy as np
import yaml
from pydantic import model_validator

from cpid.core.settings import (
    FractionBelowOne,
    NonNegative,
    Number,
    Positive,
    PositiveInt,
    TrainingBudget,
    define_setting,
)
from cpid.tabular.planning.gain_rules import GAIN_NAMES, INTEGRATOR_CONSTANTS, VI_GAINS, GainRule
from cpid.tabular.settings.base import Gain, ValueAlgoConfig, ValueConfig
lazy from cpid.tabular.learning.sampling import TdTrainer

StepSizeSchedule = tuple[NonNegative, Positive]
SCHEDULE_NAMES = ("value_rate", "integrator_rate", "lag_rate")
_TASKS = {"td": "evaluation", "pid_td": "evaluation", "q_learning": "control", "pid_q_learning": "control"}
_DEFAULT_ROW_COUNT = 100
_DEFAULT_SCHEDULE = (0.25, 100.0)
_ZERO_SCHEDULE = (0.0, 1.0)
_TUNED_DISCOUNT = 0.99
_PAPER_CHAIN_OPTIONS = {"forward": 0.2, "backward": 0.7, "reward_on_arrival": True}


class TdAlgoConfig(ValueAlgoConfig):
    runs: PositiveInt = define_setting(20, "Independent runs in the job. The metrics are their means.")
    log_every: PositiveInt | None = define_setting(None, "Samples between rows. Default: a hundredth of `total_steps`.")
    value_rate: StepSizeSchedule | None = define_setting(
        None, "c and M of the step size min(c, M / (n + 1)), after n visits. Default: tuned."
    )


class PidTdAlgoConfig(TdAlgoConfig):
    integrator_rate: StepSizeSchedule | None = define_setting(
        None, "c and M for the integrator z. Default: tuned, or `[0.25,100]`."
    )
    lag_rate: StepSizeSchedule | None = define_setting(
        None, "c and M for the lagged copy W. Default: tuned, or `[0.25,100]`."
    )
    alpha: Number | None = define_setting(None, "α. Default: tuned; 0.05 with given gains, and 0.95 under adaptation.")
    beta: FractionBelowOne | None = define_setting(
        None, "β. Default: tuned; 0.95 with given gains, and 0.05 under adaptation."
    )
    eta: Positive | None = define_setting(
        None, "η, the step size of gain adaptation. Default: 1e-7, or 2e-8 in Q-learning."
    )
    epsilon: Positive | None = define_setting(
        None, "ε, which keeps gain adaptation's denominator above 0. Default: 0.1."
    )


class TdConfig(ValueConfig):
    """The config of `algo=td` and `algo=q_learning`."""

    algo: TdAlgoConfig
    total_steps: PositiveInt = define_setting(100_000, "Samples in each run.")

    @model_validator(mode="before")
    @classmethod
    def _set_task(cls, values: dict[str, Any]) -> dict[str, Any]:
        name = values["algo"]["name"]
        task = _TASKS[name]
        if values.get("task", task) != task:
            alternative = "q_learning" if task == "evaluation" else "td"
            raise ValueError(f"algo={name} supports only task={task}; try algo={alternative}")
        return values | {"task": task}

    @model_validator(mode="after")
    def _resolve_defaults(self) -> Self:
        self._resolve_gains()
        self.algo.set_defaults(self._get_tuned_defaults(self.algo.name.removeprefix("pid_")))
        self.algo.set_defaults({"log_every": math.ceil(self.total_steps / _DEFAULT_ROW_COUNT)})
        return self

    def _resolve_gains(self) -> None:
        pass

    def _get_tuned_defaults(self, algo_name: str) -> dict[str, Any]:
        """Return the defaults that were tuned for this MDP and discount, or else the general ones."""
        options = self.env.model_dump(exclude_defaults=True, exclude={"name", "seed"})
        is_paper_chain = options == _PAPER_CHAIN_OPTIONS
        mdp_name = "ChainWalk of the PID TD paper" if is_paper_chain else None if options else self.env.name
        tuned = _read_tuned_defaults()
        defaults = tuned[mdp_name if mdp_name in tuned and self.discount == _TUNED_DISCOUNT else "any other"][algo_name]
        return {
            key: (value[0], float(f"{value[1] / (1 - self.discount):.6g}")) if key in SCHEDULE_NAMES else value
            for key, value in defaults.items()
        }

    def create_trainer(self, thread_count: int) -> Any:
        return TdTrainer(self, thread_count)

    @property
    def kind(self) -> str:
        return "sampled"

    def get_budget(self) -> TrainingBudget:
        return TrainingBudget("steps", self.total_steps, "total_steps")

    def get_kernel_hyperparameters(self) -> dict[str, Any]:
        """Return the fields of `TdHyperparameters` except the discount. Those that the algo does not use are 0."""
        algo = self.algo.model_dump()
        schedules = np.array([algo.get(name, _ZERO_SCHEDULE) for name in SCHEDULE_NAMES], float)
        return {name: algo.get(name) or 0.0 for name in ("alpha", "beta", "eta", "epsilon")} | {"schedules": schedules}


class PidTdConfig(TdConfig):
    """The config of `algo=pid_td` and `algo=pid_q_learning`."""

    algo: PidTdAlgoConfig
    gains: str | None = define_setting(None, "`fixed`, or `adaptive`, which is the default if `algo.eta` is given.")
    kp: Gain | None = define_setting(None, "Proportional gain, or its initial value. Default: 1.")
    ki: Gain | None = define_setting(
        None, "Integral gain. Default: tuned, or 0 under adaptation or if another gain is given."
    )
    kd: Gain | None = define_setting(None, "Derivative gain. Default: as for `ki`.")

    def _resolve_gains(self) -> None:
        has_given_gains = any(gain is not None for gain in (self.kp, self.ki, self.kd))
        has_adaptation_settings = bool(self.algo.eta or self.algo.epsilon)
        default_rule = GainRule.ADAPTIVE if has_adaptation_settings and not has_given_gains else GainRule.FIXED
        self.set_defaults({"gains": default_rule.value})
        if self.gains == GainRule.ADAPTIVE:
            eta = 1e-7 if self.task == "evaluation" else 2e-8  # The values in the authors' scripts.
            self.algo.set_defaults({"alpha": 0.95, "beta": 0.05, "eta": eta, "epsilon": 0.1})
        elif self.gains != GainRule.FIXED:
            raise ValueError(f"gains={self.gains} does not apply to algo={self.algo.name}; try fixed or adaptive")
        elif has_adaptation_settings:
            raise ValueError("algo.eta and algo.epsilon do not apply to gains=fixed; try gains=adaptive")
        elif not has_given_gains:
            # The tuned step sizes are valid only with the gains that they were tuned with.
            defaults = self._get_tuned_defaults(self.algo.name)
            self.set_defaults({name: defaults.pop(name) for name in ("ki", "kd")})
            self.algo.set_defaults(defaults)
        self.set_defaults(dict(zip(GAIN_NAMES, VI_GAINS, strict=True)))
        self.algo.set_defaults(
            {**INTEGRATOR_CONSTANTS, "integrator_rate": _DEFAULT_SCHEDULE, "lag_rate": _DEFAULT_SCHEDULE}
        )

    @property
    def initial_gains(self) -> tuple[float, ...]:
        return self.kp or 0.0, self.ki or 0.0, self.kd or 0.0


@cache
def _read_tuned_defaults() -> dict[str, Any]:
    return yaml.safe_load(resources.files("cpid.conf").joinpath("tuned_steps.yaml").read_bytes())
