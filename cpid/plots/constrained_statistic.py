"""The statistic of episode cost that a run constrains, under each `cost_measure`."""

from typing import Any, NamedTuple

from cpid.safe_rl.config import CostMeasure

STATISTIC_KEYS = {measure.value: measure.key for measure in CostMeasure}
"""By `cost_measure`, the statistic's summary key and metrics column, without a constraint's suffix."""
STATISTIC_LABELS = {"mean": "Cost", "cvar": "Cost CVaR", "chance": "P(cost > limit)"}


class ConstrainedStatistic(NamedTuple):
    """What a run's verdict is about. Results are comparable only if both fields are equal."""

    cost_measure: str
    risk_level: float | None

    @property
    def key(self) -> str:
        """Its entry of `STATISTIC_KEYS`."""
        return STATISTIC_KEYS[self.cost_measure]

    @property
    def label(self) -> str:
        """Its axis label."""
        return STATISTIC_LABELS[self.cost_measure]

    @property
    def is_tail(self) -> bool:
        """Whether it is any statistic but the mean."""
        return self.cost_measure != "mean"

    @property
    def threshold_label(self) -> str:
        """The name of its threshold in a figure."""
        return "risk level" if self.cost_measure == "chance" else "limit"

    def get_threshold(self, values: Any, suffix: str = "") -> Any:
        """Return its upper bound. `values` is a run's config, summary or metrics, and `suffix` a constraint's."""
        return self.risk_level if self.cost_measure == "chance" else values[f"cost_limit{suffix}"]
