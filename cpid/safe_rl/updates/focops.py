"""FOCOPS (Zhang, Vuong and Ross 2020). With K(s) = KL(π_θ ‖ π_k) at a state and τ the temperature,

    L = mean[(K − r (A − ν β A_C) / τ) 1(K ≤ δ)],

until the mean of K passes δ. The multiplier ν follows the cost's excess by projected ascent, which is integral control.
"""

from dataclasses import dataclass

lazy from torch.distributions import kl_divergence

from cpid.core.settings import Positive, define_setting
from cpid.safe_rl.config import LagrangianConfig
from cpid.safe_rl.on_policy.config import KlLimitConfig, MinibatchConfig, OnPolicyConfig, UnlaggedConfig
from cpid.safe_rl.updates.base import StatelessRule
lazy from cpid.safe_rl.updates.interface import Update


class FocopsConfig(LagrangianConfig, KlLimitConfig, UnlaggedConfig, MinibatchConfig, OnPolicyConfig):
    temperature: Positive = define_setting(1.5, "τ. The larger it is, the closer the policy stays to the last one.")

    def create_update_rule(self) -> Focops:
        return Focops(self.kl_limit, self.temperature)


@dataclass
class Focops(StatelessRule):
    kl_limit: float = 0.02
    temperature: float = 1.5

    def improve(self, update: Update) -> None:
        policy, old_policy = update.policy, update.policy.frozen()
        for samples in update.minibatches():
            outputs = policy(samples.observations)
            kl = kl_divergence(policy.create_distribution(outputs), old_policy.distribution(samples.observations))
            if kl.mean() > self.kl_limit:
                break
            ratio = (policy.compute_log_probs(outputs, samples.actions) - samples.old_log_probs).exp()
            surrogate = ratio * (samples.advantages[0] - update.weighted_cost(samples)) / self.temperature
            update.descend(((kl - surrogate) * (kl.detach() <= self.kl_limit)).mean())
