"""What a limit d on the episode cost C means. Each measure is the mean of a value of C, and has a threshold:

    measure    value                       threshold
    mean       C                           d
    chance     1[C > d]                    α
    cvar       η + (C − η)+ / α            d

α is the risk level, and η is the (1 − α) quantile of C (Rockafellar and Uryasev 2000). No other η gives a lower mean,
so an upper bound on that mean also bounds the CVaR.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cpid.core import stats
from cpid.safe_rl.config import CostMeasure

_WORST_COST_PER_DEVIATION, _WORST_COST_PER_LIMIT = 3, 10


class CostLimit(NamedTuple):
    """A limit, with what training observed of its cost. The field names are keys of the checkpoint."""

    value: float
    max_step_cost: float
    """It bounds the worst episode from below where the evaluation saw no costly one."""
    recent_estimates: Sequence[Sequence[float]]
    """For each of the last iterations, an estimate of the measure and the number of episodes that it amounts to."""
    measure: str = CostMeasure.MEAN
    risk_level: Any = None
    """α, unless the measure is the mean."""

    @property
    def threshold(self) -> float:
        """The highest permitted value of the measure."""
        return self.risk_level if self.measure == CostMeasure.CHANCE else self.value

    def compute_values(self, costs: np.ndarray, worst_cost: float = 0.0) -> tuple[np.ndarray, float]:
        """Return the values whose mean is the measure of the episode `costs`, and the value of `worst_cost`."""
        if self.measure == CostMeasure.CHANCE:
            return (costs > self.value).astype(float), 1.0
        if self.measure == CostMeasure.CVAR:
            quantile = compute_value_at_risk(costs, self.risk_level)
            values = quantile + (np.r_[costs, worst_cost] - quantile).clip(min=0) / self.risk_level
            return values[:-1], values[-1]
        return costs, worst_cost

    def compute_measure(self, costs: np.ndarray) -> float:
        return float(self.compute_values(costs)[0].mean())

    def compute_interval(self, costs: np.ndarray, worst_cost: float, count: int | None = None) -> list[float]:
        """Return the 95% interval of the measure, from `costs` or from `count` episodes that are distributed alike."""
        return stats.compute_bounded_interval(*self.compute_values(costs, worst_cost), count)

    def estimate_worst_cost(self, costs: np.ndarray, max_episode_cost: float | None) -> float:
        """Return the highest episode cost that the verdict allows for: `max_episode_cost`, unless that is unknown.

        No sample can rule out a cost of any size, so an unknown maximum is extrapolated from `costs`.
        """
        if max_episode_cost is not None:
            return max_episode_cost
        # A limit of 1 or more would not constrain a 0/1 cost, so it shows that higher costs are possible.
        if self.value < 1 and self.max_step_cost <= 1 and ((costs == 0) | (costs == 1)).all():
            return 1.0
        extrapolated = costs.mean() + _WORST_COST_PER_DEVIATION * (costs.max() - costs.mean())
        return max(extrapolated, _WORST_COST_PER_LIMIT * self.value, self.max_step_cost)


def compute_value_at_risk(costs: np.ndarray, risk_level: float) -> float:
    """Return the lowest of `costs` that at most the fraction `risk_level` of them exceed."""
    return float(np.quantile(costs, 1 - risk_level, method="inverted_cdf"))
