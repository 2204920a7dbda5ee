"""P3O (Zhang et al. 2022): PPO with an exact penalty for each constraint, and no multiplier.

    L = L_PPO(A) + κ Σ (mean max(r A_C, clip(r) A_C) + (J_k − d) / T)+ / σ_C

The excess is divided by the episode's length T because the surrogate is a mean over steps. Both are divided by
σ_C, the standard deviation of A_C, so that κ suits any scale of cost.
"""

from dataclasses import dataclass

from cpid.core.settings import Positive
from cpid.safe_rl.config import define_family_setting
from cpid.safe_rl.on_policy.config import ExcessGainConfig, OnPolicyConfig, PpoClipConfig, UnlaggedConfig
from cpid.safe_rl.updates.base import StatelessRule
lazy from cpid.safe_rl import losses
lazy from cpid.safe_rl.updates.interface import Update


class P3oConfig(ExcessGainConfig, UnlaggedConfig, PpoClipConfig, OnPolicyConfig):
    penalty: Positive = define_family_setting("κ, the weight of a predicted excess.")

    def create_update_rule(self) -> P3o:
        return P3o(self.penalty, self.excess_gain, self.clip)


@dataclass
class P3o(StatelessRule):
    penalty: float = 20.0
    excess_gain: float = 1.0
    clip: float = 0.2

    def improve(self, update: Update) -> None:
        cost_stds = update.samples.advantages[1:].std(dim=1, correction=0) + 1e-12
        for samples in update.minibatches():
            log_ratio = samples.log_ratio(update.policy)
            loss = losses.compute_clipped_loss(log_ratio, samples.advantages[0], self.clip)
            for excess, advantage, cost_std in zip(update.excesses(), samples.advantages[1:], cost_stds, strict=False):
                # A minibatch's own mean advantage is noise, and far larger than the excess of one step.
                cost_increase = losses.compute_clipped_loss(log_ratio, advantage.mean() - advantage, self.clip)
                loss = loss + self.penalty * (cost_increase + self.excess_gain * excess).relu() / cost_std
            update.descend(loss)
