"""CPO (Achiam et al. 2017). With g and b the gradients of mean(r A) and mean(r A_C), the step solves

    max gᵀx   subject to   c + bᵀx ≤ 0  and  ½ xᵀHx ≤ δ,         c = (J_k − d) / T.

The excess is divided by the episode's length T because the surrogate is a mean over steps. Where no step in the
trust region is feasible, it takes the one that lowers the cost most.
"""

import math
from dataclasses import dataclass

from cpid.safe_rl.on_policy.config import ExcessGainConfig, OnPolicyConfig, TrustRegionConfig
from cpid.safe_rl.updates.base import TrustRegionRule
lazy from cpid.safe_rl.updates.interface import Update
lazy from cpid.safe_rl.updates.trust_region import compute_step_scale


class CpoConfig(ExcessGainConfig, TrustRegionConfig, OnPolicyConfig):
    def create_update_rule(self) -> Cpo:
        return Cpo(self.kl_limit, self.cg_iterations, self.damping, self.fisher_samples, self.excess_gain)


def solve_step_coefficients(q: float, r: float, s: float, excess: float, kl_limit: float) -> tuple[float, float]:
    """Return the solution as multiples of H⁻¹g and H⁻¹b, from q = gᵀH⁻¹g, r = gᵀH⁻¹b and s = bᵀH⁻¹b."""
    unconstrained_scale = compute_step_scale(kl_limit, q)
    if s <= 0 or excess + unconstrained_scale * r <= 0:
        return unconstrained_scale, 0.0
    if (remaining_kl := kl_limit - excess**2 / (2 * s)) <= 0:
        return 0.0, -compute_step_scale(kl_limit, s)
    # Project onto the constraint's plane, and use the remaining KL divergence along it.
    tangent_scale = compute_step_scale(remaining_kl, q - r**2 / s) if q - r**2 / s > 1e-6 * q else 0.0
    return tangent_scale, -(excess + tangent_scale * r) / s


@dataclass
class Cpo(TrustRegionRule):
    excess_gain: float = 1.0

    def improve(self, update: Update) -> None:
        region, advantages = self.create_trust_region(update), update.samples.advantages
        excess = self.excess_gain * excesses[0] if (excesses := update.excesses()) else -math.inf
        g, b = map(region.compute_gradient, region.compute_surrogates(advantages))
        reward_direction, cost_direction = map(region.solve_natural_gradient, (g, b))
        q, r, s = map(float, (g @ reward_direction, g @ cost_direction, b @ cost_direction))
        reward_scale, cost_scale = solve_step_coefficients(q, r, s, excess, region.kl_limit)

        def is_acceptable() -> bool:
            reward, cost = region.compute_surrogates(advantages).tolist()
            return cost <= max(-excess, 0) and (excess > 0 or reward >= 0)

        step = reward_scale * reward_direction + cost_scale * cost_direction
        self.step_fraction = region.run_line_search(step, is_acceptable)
        self.is_recovery_step = not reward_scale and excess > 0

    def terms(self) -> dict[str, float]:
        return {"step_share": self.step_fraction, "recovering": int(self.is_recovery_step)}
