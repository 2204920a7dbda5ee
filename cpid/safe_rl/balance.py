"""β, which puts each cost on the scale of the reward, so that λ stays near 1 whatever their units."""

from collections.abc import Sequence

import numpy as np

from cpid.control.constraint import Constraint
from cpid.safe_rl import losses
from cpid.safe_rl.config import DeepRlConfig, LagrangianConfig
from cpid.safe_rl.cost_estimator import EpisodeEstimate


class CostBalance:
    """β is the ratio of two moving averages, of a norm of the reward and of the same norm of the cost."""

    def __init__(self, config: DeepRlConfig, cost_count: int) -> None:
        lagrangian = config if isinstance(config, LagrangianConfig) else None
        self.is_enabled = bool(lagrangian and lagrangian.balance)
        self.weights = np.full(cost_count, lagrangian.cost_weight if lagrangian else 1.0)
        self.rate = 1 - lagrangian.balance_smoothing if lagrangian else 1.0
        self.norms = np.zeros(1 + cost_count)

    def update_scales(
        self, norms: np.ndarray | None, constraints: Sequence[Constraint], estimate: EpisodeEstimate | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each cost's β on this batch's `norms` alone, and smoothed. Unless `is_enabled`, they may be None."""
        if norms is None or not self.is_enabled:
            return self.weights, self.weights
        # Averaging the norms, not their ratio, keeps β finite through a batch with almost no cost.
        rates = self.rate * np.r_[1.0, _compute_relevances(constraints, estimate)] if self.norms.any() else 1.0
        # Without costs, a cost's norm is only its critic's error, whose decay would raise β without bound.
        rates = np.where(norms > self.norms, np.max(rates), rates)
        self.norms = (1 - rates) * self.norms + rates * norms
        raw_scales, scales = map(losses.compute_cost_gradient_scales, (norms, self.norms))
        return self.weights * raw_scales, self.weights * scales


def list_beta_columns(raw_betas: np.ndarray, betas: np.ndarray) -> list[dict[str, float]]:
    """Return each constraint's metrics, from the result of `CostBalance.update_scales`."""
    return [{"beta": beta, "beta_raw": raw} for beta, raw in zip(betas, raw_betas, strict=True)]


def _compute_relevances(constraints: Sequence[Constraint], estimate: EpisodeEstimate | None) -> np.ndarray:
    """Return for each cost how much the batch says about its norm at the target: 0 without costs, and up to 1."""
    if not estimate:
        return np.ones(len(constraints))
    costs, targets = estimate.totals[1:], np.array([constraint.target for constraint in constraints])
    return np.divide(costs, targets, out=np.sign(costs), where=targets > 0).clip(0, 1)
