"""Limits how far one update moves the policy, whatever the update rule."""

import math

import torch
from torch import Tensor
from torch.distributions import kl_divergence

from cpid.safe_rl.policy import Policy
from cpid.safe_rl.sequences import Sequences

_MAX_BACKTRACKS = 5
# Aiming below the limit usually makes one backtrack enough.
_TARGET_FRACTION = 0.8


class KlLimiter:
    """Remembers `policy` as π_old, and measures the mean of KL(π_old ‖ π) over `inputs`.

    PPO's clipping removes the incentive for a large change, but momentum and shared weights still cause one. Stopping
    early would not help either, since a single gradient step can exceed the limit once the action noise is small.
    """

    @torch.no_grad()
    def __init__(self, policy: Policy, inputs: Tensor | Sequences) -> None:
        self.policy, self.inputs, self.old_distribution = policy, inputs, policy.distribution(inputs)
        self.old_parameters = [parameter.clone() for parameter in policy.parameters()]

    def compute_kl(self) -> float:
        return kl_divergence(self.old_distribution, self.policy.distribution(self.inputs)).mean().item()

    @torch.no_grad()
    def shorten_step(self, max_kl: float) -> float | None:
        """Move the policy back until its divergence is at most `max_kl`. Return that, or None if it already was."""
        kl = initial_kl = self.compute_kl()
        for _ in range(_MAX_BACKTRACKS):
            if not max_kl < kl < math.inf:
                break
            # KL is quadratic in a short step.
            for parameter, old_parameter in zip(self.policy.parameters(), self.old_parameters, strict=True):
                parameter.lerp_(old_parameter, 1 - math.sqrt(_TARGET_FRACTION * max_kl / kl))
            kl = self.compute_kl()
        return kl if initial_kl > max_kl else None
