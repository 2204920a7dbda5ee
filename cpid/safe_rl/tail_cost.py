"""Turns a limit d on the tail of the episode cost into one on a mean, which every update rule can handle.

C is the cost that an episode has accumulated, which the networks observe. A step's *surrogate cost* is the increase of

    φ(C) = ∫₀^C w(x) dx,          w(x) = (1 + clip(x / k, 0, 1)) / 2.

Under `chance` the knee k is d. Under `cvar` it is the (1 − α) quantile η of the recent episodes' costs, up to d.
The exact costs, 1[C > d] and (C − η)+, would be 0 until C reaches the knee: a discounted critic would not see early
costs use up the budget, and the gradient would rest on a few episodes. Beyond the knee, w = 1 keeps the policy from
giving up on an episode.

The controller holds the mean of φ at a target: its mean over the recent episodes, times the factor by which their tail
would have to change to reach its threshold. So the target equals the mean just where the tail is at its threshold.
"""

from dataclasses import dataclass

import numpy as np

from cpid.safe_rl.config import CostMeasure
from cpid.safe_rl.limits import CostLimit, compute_value_at_risk

_MAX_TARGET_FACTOR = 4.0
# The quantile of integer costs can equal the limit over a wide range of probabilities.
_MIN_FACTOR_BOUND = 1.02


@dataclass
class TailSurrogate:
    """The surrogate of `limit`, given the costs of the `recent` episodes, of which there may be none yet."""

    limit: CostLimit
    recent: np.ndarray

    def __post_init__(self) -> None:
        self.knee, self.is_chance = self.limit.value, self.limit.measure == CostMeasure.CHANCE
        if len(self.recent) and not self.is_chance:
            self.knee = float(np.clip(compute_value_at_risk(self.recent, self.limit.risk_level), 0, self.knee))
        # Without a jump in φ, no positive target would exclude many small violations of a limit of 0.
        self.jump = self.limit.max_step_cost if self.is_chance and not self.knee else 0.0

    def compute_potential(self, accumulated_costs: np.ndarray) -> np.ndarray:
        """Return φ."""
        knee = self.knee
        ramp = accumulated_costs.clip(0, knee) ** 2 / (2 * knee or 1) + (accumulated_costs - knee).clip(min=0)
        return (accumulated_costs + ramp) / 2 + self.jump * (accumulated_costs > 0)

    def compute_step_costs(self, costs: np.ndarray, accumulated_costs: np.ndarray) -> np.ndarray:
        """Return the surrogate of each step's cost. `accumulated_costs` include it."""
        return self.compute_potential(accumulated_costs) - self.compute_potential(accumulated_costs - costs)

    def compute_target(self, threshold: float) -> float:
        """Return the mean of φ at which the measure would be at `threshold`."""
        limit, recent = self.limit, self.recent
        # By Markov's and Jensen's inequalities, a mean of φ up to this meets the threshold under any distribution.
        if self.is_chance:
            safe_target = threshold * (float(self.compute_potential(np.array(limit.value))) + self.jump)
        else:
            safe_target = limit.risk_level * float(self.compute_potential(np.array(threshold)))
        if not len(recent):
            return safe_target
        factor = _divide_capped(threshold, limit.compute_measure(recent))
        if self.is_chance:
            # Where episodes cost nearly the same, a small change of that cost moves the probability from 0 to 1.
            cost_factor = _divide_capped(limit.value, compute_value_at_risk(recent, min(threshold, 1)))
            factor = np.clip(factor, min(cost_factor, 1 / _MIN_FACTOR_BOUND), max(cost_factor, _MIN_FACTOR_BOUND))
        return max(float(factor * self.compute_potential(recent).mean()), safe_target)


def _divide_capped(numerator: float, denominator: float) -> float:
    return min(numerator / denominator, _MAX_TARGET_FACTOR) if denominator > 0 else _MAX_TARGET_FACTOR
