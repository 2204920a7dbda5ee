"""The `algo` settings of the on-policy family. Each module in `updates/` combines them for its algorithm."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from cpid.core.settings import (
    ConfigModel,
    Fraction,
    FractionBelowOne,
    NonNegative,
    Number,
    Positive,
    PositiveInt,
    define_setting,
)
from cpid.safe_rl.config import ConstrainedConfig, DeepRlConfig, define_family_setting
from cpid.safe_rl.updates.base import UpdateRule


class OnPolicyConfig(DeepRlConfig):
    critic_passes: PositiveInt = define_family_setting("Epochs of the critics on each batch.")
    critic_minibatch_size: PositiveInt = define_setting(512, "Samples per gradient step of the critics.")
    critic_learning_rate: Positive = define_family_setting(
        "The critics' initial learning rate; it falls linearly to 0."
    )
    initial_log_std: Number = define_setting(-0.5, "Log of the initial action noise, with Box actions scaled to ±1.")
    lstm_size: Annotated[PositiveInt, Field(le=2048)] | None = define_setting(
        None, "Units of the [LSTM](methods.md#recurrent-policies) in each network. `network=lstm` sets it."
    )
    sequence_length: PositiveInt = define_setting(64, "The most actions through which a recurrent network learns.")
    gae_lambda: Fraction = define_family_setting("The λ of generalized advantage estimation.")
    optimiser: Literal["adam", "soap"] = define_setting(
        "adam", "`adam` or [`soap`](methods.md#shared-training-options)."
    )
    momentum: FractionBelowOne = define_setting(0.9, "β₁ of the policy's optimizer.")
    bias_rate: Positive = define_setting(
        1.0, "Under `soap`, scales the learning rate of the policy's biases and action noise."
    )
    advantages: Literal["standardised", "raw"] = define_setting(
        "standardised", "`standardised` scales A_R to unit variance and centers both; `raw` does neither."
    )
    reward_scale: Positive = define_setting(1.0, "Multiplies the reward in the policy loss; needs raw advantages.")

    @model_validator(mode="after")
    def _validate_reward_scale(self) -> Self:
        if self.reward_scale != 1 and self.advantages != "raw":
            raise ValueError("standardizing undoes algo.reward_scale; add algo.advantages=raw")
        return self

    @model_validator(mode="after")
    def _validate_lstm(self) -> Self:
        if self.lstm_size and not self.hidden_sizes:
            raise ValueError("network=lstm needs a layer before the LSTM; add algo.hidden_sizes=[64]")
        return self

    def create_update_rule(self) -> UpdateRule:
        """Return the algorithm's update rule, with these settings."""
        raise NotImplementedError


class MinibatchConfig(ConfigModel):
    """Of the first-order update rules."""

    minibatch_size: PositiveInt = define_family_setting("Env steps per gradient step.")
    policy_passes: PositiveInt = define_family_setting("Epochs of the policy on each batch.")
    learning_rate: Positive = define_family_setting("The policy's initial learning rate.")
    max_kl: Positive | None = define_setting(
        None, "An update whose mean KL divergence is above this is shortened; null lifts the limit."
    )


class PpoClipConfig(MinibatchConfig):
    clip: Positive = define_setting(0.2, "ε, PPO's limit on the probability ratio.")


class KlLimitConfig(ConfigModel):
    kl_limit: Positive = define_family_setting("δ, the limit on the mean KL divergence of one update.")


class UnlaggedConfig(ConfigModel):
    lag: bool = define_setting(False, "Off, since the update rule assumes that the current policy collected the batch.")


class TrustRegionConfig(KlLimitConfig, UnlaggedConfig):
    """Of the second-order update rules."""

    cg_iterations: PositiveInt = define_setting(10, "Iterations of conjugate gradient.")
    damping: NonNegative = define_setting(0.1, "Added to the diagonal of the Fisher matrix.")
    fisher_samples: PositiveInt = define_setting(4096, "The most samples from which the Fisher matrix is estimated.")


class ExcessGainConfig(ConstrainedConfig):
    """Of the update rules that act on the cost's excess directly, with no multiplier."""

    excess_gain: Positive = define_family_setting("Multiplies the cost's excess over its limit in the update.")
