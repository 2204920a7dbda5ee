"""The `algo` settings that every deep algorithm shares, and those of its constraint handling."""

from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import Field

from cpid.control.settings import IntegralControlConfig
from cpid.core.settings import (
    ConfigModel,
    Fraction,
    FractionBelowOne,
    NamedConfig,
    NonNegative,
    Positive,
    PositiveInt,
    define_setting,
)


class ActionMode(StrEnum):
    """How a saved policy acts: the `action_mode` entry of `summary.json` and of a checkpoint."""

    DETERMINISTIC = "deterministic"
    """The mean of a Gaussian policy, or the most probable action of a categorical one."""
    STOCHASTIC = "stochastic"

    @property
    def label(self) -> str:
        """The word before "actions" in messages, and the key in `evaluation.json`."""
        return "mean" if self is ActionMode.DETERMINISTIC else "sampled"


class CostMeasure(StrEnum):
    """What `cost_limit` limits. `limits.py` defines each."""

    MEAN = "mean"
    CHANCE = "chance"
    CVAR = "cvar"

    @property
    def key(self) -> str:
        """Its name in the summary and the metrics."""
        return {"mean": "cost", "chance": "violation_probability", "cvar": "cost_cvar"}[self]


def define_family_setting(description: str) -> Any:
    """Return a field whose defaults are in `conf/env/family/`."""
    return define_setting(..., f"{description} Default: by the env's family.")


class DeepRlConfig(NamedConfig):
    """What the trainer, the schedule and the agent read, whatever the algorithm."""

    batch_size: PositiveInt = define_family_setting("Env steps per iteration, over all envs.")
    decay_power: NonNegative = define_family_setting(
        "The policy's learning rate falls as the remaining fraction of the run, to this power."
    )
    lag: bool = define_setting(True, "Collect the next batch during the update, with the policy from before it.")
    action_repeat: Annotated[PositiveInt, Field(le=1000)] = define_setting(
        1, "Env steps for which training repeats each action."
    )
    unheld_share: Fraction = define_setting(0.1, "The final fraction of the run, in which actions are not repeated.")
    hidden_sizes: list[Annotated[PositiveInt, Field(le=8192)]] = define_setting(
        [64, 64], "Layer widths of the policy and of each critic."
    )
    activation: Literal["relu", "tanh"] = define_setting("relu", "`relu` or `tanh`.")
    lidar_power: Literal[1, 2, 4, 8, 16] = define_setting(
        1, "The networks see the obstacles' lidar readings to this power, which emphasizes the near ones."
    )
    normaliser_share: Annotated[Fraction, Field(gt=0)] = define_family_setting(
        "Fraction of the run after which the observation normalizer is frozen."
    )
    eval_episodes: Annotated[PositiveInt, Field(le=10**7)] | None = define_setting(
        None, "Test episodes for the verdict. Default: [as many as it needs](evaluation.md#the-number-of-episodes)."
    )
    action_mode: Literal["deterministic", "stochastic"] | None = define_setting(
        None,
        "`deterministic` saves the mean action, and `stochastic` the sampling policy. "
        "Default: [chosen on validation episodes](evaluation.md#the-action-mode).",
    )

    @property
    def fixed_action_mode(self) -> ActionMode | None:
        return ActionMode(self.action_mode) if self.action_mode else None


class ConstrainedConfig(ConfigModel):
    """Of every algorithm that acts on the cost."""

    margin: FractionBelowOne = define_setting(
        0.0, "Target this fraction below the limit. The verdict is on the limit itself."
    )
    calibrate: bool = define_setting(
        True, "Approach the limit from below, and [save a validated policy](evaluation.md#calibration)."
    )
    calibration_margin: FractionBelowOne | None = define_setting(
        None, "Calibration targets this fraction below the limit until it relaxes. Default: by the cost's noise."
    )
    min_cost_events: NonNegative = define_setting(
        0.0, "Batches [grow](methods.md#rare-costs) until they are expected to hold this many cost events."
    )
    free_share: FractionBelowOne = define_setting(0.0, "The initial fraction of the run, in which the cost is ignored.")


class LagrangianConfig(IntegralControlConfig, ConstrainedConfig):
    """Of the algorithms that have a multiplier."""

    head_start: NonNegative = define_setting(
        0.0, "[Added to the initial multiplier](methods.md#the-initial-multiplier)."
    )
    balance: bool = define_family_setting("Weight the cost gradient by β = ‖∇J‖ / ‖∇J_C‖.")
    cost_weight: Positive = define_setting(1.0, "Multiplies β. The lower it is, the weaker a given λ.")
    scale_gains: bool = define_family_setting("Multiply the gains by 25 / limit, so that they suit any scale of cost.")
    balance_smoothing: FractionBelowOne = define_setting(0.9, "Decay of the moving averages of those two norms.")
    prediction_gain: Positive = define_setting(2.0, "g, in the predicted cost.")


class PredictionConfig(ConfigModel):
    predict: bool = define_setting(
        False, "At each gradient step, let P act on the cost that the update is about to cause."
    )
