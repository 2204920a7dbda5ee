"""The `algo` settings of the off-policy family."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from cpid.control.settings import PidControlConfig
from cpid.core.settings import Fraction, NonNegativeInt, Number, Positive, PositiveInt, define_setting
from cpid.safe_rl.config import DeepRlConfig, LagrangianConfig, define_family_setting

_Entropy = Annotated[Number, Field(ge=-3.5, le=0)]


class SacConfig(DeepRlConfig):
    minibatch_size: PositiveInt = define_family_setting("Transitions per gradient step.")
    update_ratio: Positive = define_family_setting("Gradient steps of the critics per env step.")
    policy_interval: PositiveInt = define_setting(2, "Gradient steps of the critics for each of the policy.")
    learning_starts: NonNegativeInt = define_family_setting("Transitions to collect before the first gradient step.")
    buffer_size: Annotated[PositiveInt, Field(ge=10)] = define_family_setting("Transitions in the replay buffer.")
    n_step: Annotated[PositiveInt, Field(le=1000)] = define_setting(
        3, "n, the actions whose rewards and costs a target sums before it bootstraps."
    )
    polyak_rate: Annotated[Fraction, Field(gt=0)] = define_setting(
        0.02, "τ, the fraction by which the target critics move at each gradient step."
    )
    learning_rate: Positive = define_family_setting("The policy's initial learning rate.")
    critic_learning_rate: Positive = define_family_setting(
        "The critics' initial learning rate; it falls linearly to 0."
    )
    optimiser: Literal["adam", "soap"] = define_setting(
        "soap", "`adam` or [`soap`](methods.md#shared-training-options)."
    )
    initial_entropy: _Entropy = define_setting(-0.5, "The policy's [target entropy](sac.md#exploration) at the start.")
    final_entropy: _Entropy = define_setting(-2.0, "The same at the end. It moves linearly between them.")

    @model_validator(mode="before")
    @classmethod
    def _reject_lstm(cls, values: Any) -> Any:
        if isinstance(values, dict) and "lstm_size" in values:
            raise ValueError(f"algo={values['name']} cannot train network=lstm; try algo=pid_lagrangian")
        return values


class SacLagrangianConfig(LagrangianConfig, SacConfig):
    pass


class SacPidConfig(PidControlConfig, SacLagrangianConfig):
    pass
