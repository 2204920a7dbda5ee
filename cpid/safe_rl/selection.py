"""Chooses the policy to deliver from validation episodes, and predicts the verdict that test episodes will give it.

The verdict uses none of these episodes, so no rule here can affect its error rate.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cpid.core import stats
from cpid.safe_rl.episodes import Episodes
from cpid.safe_rl.limits import CostLimit

RETURN_TOLERANCE = 0.02
_PASS_STANDARD_ERRORS = 1.645
"""A candidate that just passes is `met` with a probability of 95%."""


@dataclass(frozen=True)
class VerdictPredictor:
    """Reads the validation episodes of any candidate. `all_episodes` are those of every candidate."""

    limits: Mapping[str, CostLimit]
    max_episode_cost: float | None
    all_episodes: Sequence[Episodes]

    def compute_cost_interval(self, episodes: Episodes, name: str) -> list[float]:
        """Return an interval of the measure of the cost `name`, which allows for the highest cost seen so far.

        Allowing for the highest possible one, as the verdict does, would take as many episodes as the test has.
        """
        costs = (other.costs[name].max() for other in self.all_episodes if other.costs)
        limit = self.limits[name]
        return limit.compute_interval(episodes.costs[name], max(limit.max_step_cost, *costs))

    def predict_interval(self, episodes: Episodes, name: str, test_count: int) -> list[float]:
        """Return the cost's interval on `test_count` episodes, widened by validation's own error."""
        costs, limit = episodes.costs[name], self.limits[name]
        worst_cost = limit.estimate_worst_cost(costs, self.max_episode_cost)
        margins = np.array(self.compute_cost_interval(episodes, name)) - limit.compute_measure(costs)
        return (limit.compute_interval(costs, worst_cost, test_count) + margins).tolist()

    def predict_upper_bound(self, episodes: Episodes, name: str, test_count: int, has_margin: bool) -> float:
        """Return the bound that `test_count` episodes will give, or with `has_margin`, will probably stay under."""
        costs, limit = episodes.costs[name], self.limits[name]
        bound = limit.compute_interval(costs, limit.estimate_worst_cost(costs, self.max_episode_cost), test_count)[1]
        values, event_value = limit.compute_values(costs, limit.max_step_cost)
        # Episodes that happen to miss the rare high costs have both too low a mean and too low a variance.
        pooled_variance = np.mean(
            [limit.compute_values(other.costs[name])[0].var() for other in self.all_episodes if other.costs]
        )
        variance = max(values.var(), pooled_variance, limit.threshold * (event_value - limit.threshold))
        return bound + has_margin * _PASS_STANDARD_ERRORS * math.sqrt(variance / len(costs) + variance / test_count)

    def predict_verdict(self, episodes: Episodes, test_count: int) -> str:
        """Return the verdict of `test_count` episodes, or "borderline" unless it is "met" or "not met" with margin.

        The margin is the sampling error of the validation `episodes`.
        """
        verdicts = {
            stats.decide_verdict(self.predict_interval(episodes, name, test_count), self.limits[name].threshold)
            for name in episodes.costs
        }
        return next((verdict for verdict in ("not met", "borderline") if verdict in verdicts), "met")


def has_return_loss(episodes: Episodes, baseline: Episodes) -> bool:
    """Return whether `episodes` return less than the paired `baseline` by over 2%, and by over one standard error."""
    losses = baseline.returns - episodes.returns
    standard_error = losses.std(ddof=1) / np.sqrt(len(losses)) if len(losses) > 1 else 0.0
    return bool(losses.mean() > max(RETURN_TOLERANCE * abs(baseline.returns.mean()), standard_error))


def is_safe_substitute(episodes: Episodes, baseline: Episodes, predictor: VerdictPredictor, test_count: int) -> bool:
    """Return whether each cost of `episodes` is shown to be within its limit, or lower than the paired `baseline`'s.

    If the baseline would be "met" on `test_count` episodes, its substitute must be too.
    """
    if predictor.predict_verdict(baseline, test_count) == "met":
        return predictor.predict_verdict(episodes, test_count) == "met"

    def is_safe(name: str) -> bool:
        limit, costs = predictor.limits[name], episodes.costs[name]
        if predictor.compute_cost_interval(episodes, name)[1] <= limit.threshold:
            return True
        baseline_values = limit.compute_values(baseline.costs.get(name, np.zeros_like(costs)))[0]
        difference_interval = stats.compute_mean_interval(limit.compute_values(costs)[0] - baseline_values)[1]
        return difference_interval is not None and difference_interval[1] < 0

    return all(map(is_safe, episodes.costs))
