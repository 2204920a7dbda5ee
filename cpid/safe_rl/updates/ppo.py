"""PPO (Schulman et al. 2017) on the Lagrangian's advantage. With r = π_θ / π_k, each minibatch takes a step on

L = −mean min(r A_λ, clip(r, 1 − ε, 1 + ε) A_λ),        A_λ = (A − λ β A_C) / (1 + λ).
"""

from typing import Any

lazy import torch

from cpid.control.settings import PidControlConfig
from cpid.safe_rl.config import LagrangianConfig, PredictionConfig
from cpid.safe_rl.on_policy.config import OnPolicyConfig, PpoClipConfig
from cpid.safe_rl.updates.base import StatelessRule
lazy from cpid.safe_rl import losses
lazy from cpid.safe_rl.updates.interface import Update
lazy from cpid.safe_rl.updates.log_ratio import convert_samples, evaluate_log_ratio


class PpoConfig(PpoClipConfig, OnPolicyConfig):
    def create_update_rule(self) -> Ppo:
        return Ppo(self.clip)


class PpoLagrangianConfig(LagrangianConfig, PpoConfig):
    pass


class PpoPidConfig(PredictionConfig, PidControlConfig, PpoLagrangianConfig):
    pass


class Ppo(StatelessRule):
    """PPO's update, with `clip` as ε."""

    def __init__(self, clip: float = 0.2) -> None:
        self.clip = clip

    def improve(self, update: Update) -> None:
        batch = convert_samples(update.policy, update.samples)
        for samples in map(batch.select_rows, update.optimizer.iterate_indices(batch.observations)):
            log_ratio, backpropagate = evaluate_log_ratio(update.policy, samples)
            derivatives = losses.differentiate_clipped_loss(log_ratio, update.penalised(samples), self.clip)
            update.optimizer.step(backpropagate(derivatives))
        self.last_log_ratio = torch.as_tensor(log_ratio)

    def terms(self) -> dict[str, Any]:
        is_clipped = self.last_log_ratio.expm1().abs() > self.clip
        return {"kl": losses.estimate_kl(self.last_log_ratio), "clip_fraction": is_clipped.float().mean()}
