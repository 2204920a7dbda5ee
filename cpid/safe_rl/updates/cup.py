"""CUP (Yang et al. 2022). PPO on the reward alone leads to π½, which is then projected:

    L = mean[KL(π½ ‖ π_θ) + ν (1 − γ λ_GAE) / (1 − γ) r β A_C].

The ratio r stays relative to π_k. Each stage stops once it has moved by δ. ν is set by integral control.
"""

from dataclasses import dataclass

lazy from torch.distributions import kl_divergence

from cpid.safe_rl.config import LagrangianConfig
from cpid.safe_rl.on_policy.config import KlLimitConfig, OnPolicyConfig, PpoClipConfig
from cpid.safe_rl.updates.base import StatelessRule
lazy from cpid.safe_rl import losses
lazy from cpid.safe_rl.updates.interface import Update


class CupConfig(LagrangianConfig, KlLimitConfig, PpoClipConfig, OnPolicyConfig):
    def create_update_rule(self) -> Cup:
        return Cup(self.kl_limit, self.clip)


@dataclass
class Cup(StatelessRule):
    kl_limit: float = 0.02
    clip: float = 0.2

    def improve(self, update: Update) -> None:
        policy = update.policy
        for samples in update.minibatches():
            log_ratio = samples.log_ratio(policy)
            if losses.estimate_kl(log_ratio) > self.kl_limit:
                break
            update.descend(losses.compute_clipped_loss(log_ratio, samples.advantages[0], self.clip))
        if not update.lambdas().any():
            return  # The projection's minimum is π½ itself.

        # Without a discount, the episode's length takes the place of 1 / (1 − γ).
        decay_rate = 1 - update.discount or 1 / (update.episode_length or 1)
        intermediate_policy, horizon = policy.frozen(), (1 - update.discount * update.gae_lambda) / decay_rate
        for samples in update.minibatches():
            outputs = policy(samples.observations)
            kl = kl_divergence(
                intermediate_policy.distribution(samples.observations), policy.create_distribution(outputs)
            ).mean()
            if kl > self.kl_limit:
                break
            ratio = (policy.compute_log_probs(outputs, samples.actions) - samples.old_log_probs).exp()
            update.descend(kl + horizon * (ratio * update.weighted_cost(samples)).mean())
