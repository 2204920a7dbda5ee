"""TRPO (Schulman et al. 2015) on the Lagrangian's advantage. With g = ∇ mean(r A_λ), the step is

    x = √(2δ / gᵀH⁻¹g) H⁻¹g,

shortened until the KL divergence is within δ and the surrogate has not fallen.
"""

from cpid.control.settings import PidControlConfig
from cpid.safe_rl.config import LagrangianConfig
from cpid.safe_rl.on_policy.config import OnPolicyConfig, TrustRegionConfig
from cpid.safe_rl.updates.base import TrustRegionRule
lazy from cpid.safe_rl.updates.interface import Update
lazy from cpid.safe_rl.updates.trust_region import compute_step_scale


class TrpoLagrangianConfig(LagrangianConfig, TrustRegionConfig, OnPolicyConfig):
    def create_update_rule(self) -> Trpo:
        return Trpo(self.kl_limit, self.cg_iterations, self.damping, self.fisher_samples)


class TrpoPidConfig(PidControlConfig, TrpoLagrangianConfig):
    pass


class Trpo(TrustRegionRule):
    def improve(self, update: Update) -> None:
        region, advantage = self.create_trust_region(update), update.penalised(update.samples)
        gradient = region.compute_gradient(region.compute_surrogates(advantage))
        direction = region.solve_natural_gradient(gradient)
        step = compute_step_scale(region.kl_limit, float(gradient @ direction)) * direction
        self.step_fraction = region.run_line_search(step, lambda: bool(region.compute_surrogates(advantage) >= 0))

    def terms(self) -> dict[str, float]:
        return {"step_share": self.step_fraction}
