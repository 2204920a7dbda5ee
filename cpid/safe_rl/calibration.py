"""Calibration's part of training: the policies, from the safest to the last iterate, among which one is delivered.

Lowering a trained policy's cost is slow, since the cost's gradient is mostly noise. So training targets a cost below
the limit, which gives the *anchor*, and then relaxes towards the limit. The *fallback* is an earlier iterate,
for the case that the anchor is over the limit. Between two of them the weights are interpolated,

    θ = (1 − α) θ_safe + α θ_relaxed,

and `policy_search.py` chooses the point of this path on validation episodes. It may also extend either end.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cpid.control.constraint import Constraint
from cpid.core import stats
from cpid.safe_rl.agent import Agent
from cpid.safe_rl.cost_estimator import EpisodeEstimate
from cpid.safe_rl.limits import CostLimit
from cpid.safe_rl.schedule import Phase
from cpid.safe_rl.serialization import load_arrays, to_arrays

FALLBACK, ANCHOR, LAST_ITERATE = -1.0, 0.0, 1.0
"""Positions on the path."""

_ESTIMATE_DECAY = 0.8
RELAXED_MARGIN_FRACTION = 0.4
"""The relaxation keeps this much of the margin, so that the noise of training stays under the limit too."""
_BASE_MARGIN, _MAX_MARGIN = 0.12, 0.6
"""The first allows for a trained policy's cost missing its target."""
_INITIAL_MARGIN_FRACTION = 0.25
_TEST_STANDARD_ERRORS = 2.5
_MIN_MARGIN_EPISODES, _UNKNOWN_NOISE_MARGIN = 10, 0.25


def compute_margin(limit: CostLimit, costs: np.ndarray, max_episode_cost: float | None, test_count: int) -> float:
    """Return how far below `limit` to train, as a fraction of its threshold, to be `met` on `test_count` episodes.

    That is the width of the verdict's bound, for episodes that vary as the recent `costs` do, plus allowances for the
    sampling errors of the test and of training.
    """
    if len(costs) < _MIN_MARGIN_EPISODES or not (threshold := limit.threshold):
        return _UNKNOWN_NOISE_MARGIN
    values, worst_value = limit.compute_values(costs, limit.estimate_worst_cost(costs, max_episode_cost))
    # Far over the limit the cost varies more than it will at the limit, about as a count does.
    values = values * math.sqrt(threshold / max(values.mean(), threshold))
    width = stats.compute_bounded_interval(values, worst_value, test_count)[1] - values.mean()
    allowance = _TEST_STANDARD_ERRORS * values.std() / math.sqrt(test_count)
    return min(_BASE_MARGIN + float(width + allowance) / threshold, _MAX_MARGIN)


def get_initial_margin(phase: Phase) -> float:
    """Return a floor on the margin that falls to 0 early in the run, when the cost overshoots its target most."""
    return _MAX_MARGIN * (1 - (1 - phase.progress_remaining) / _INITIAL_MARGIN_FRACTION)


class AgentWeights(NamedTuple):
    """What training changes of an agent. The field names are keys of the checkpoint."""

    policy: dict[str, np.ndarray]
    normalizer: dict[str, Any]

    @classmethod
    def copy_from(cls, agent: Agent) -> AgentWeights:
        return copy.deepcopy(cls(to_arrays(agent.policy), agent.normalizer.state_dict()))

    def load_into(self, agent: Agent) -> None:
        load_arrays(agent.policy, self.policy)
        agent.normalizer.load_state_dict(self.normalizer)

    def interpolate_to(self, other: AgentWeights, fraction: float) -> AgentWeights:
        """Return the weights at `fraction` of the way to `other`. Integer entries, such as counts, stay as they are."""

        def interpolate_entries(start: dict[str, Any], end: dict[str, Any], fraction: float) -> dict[str, Any]:
            return {
                key: value + fraction * (end[key] - value) if np.asarray(value).dtype.kind == "f" else value
                for key, value in start.items()
            }

        # An extrapolated variance could be negative.
        normalizer = interpolate_entries(self.normalizer, other.normalizer, min(max(fraction, 0), 1))
        return AgentWeights(interpolate_entries(self.policy, other.policy, fraction), normalizer)


class CalibrationPath:
    """Records the fallback and the anchor during training."""

    def __init__(self) -> None:
        self.fallback: AgentWeights | None = None
        self.anchor: AgentWeights | None = None
        self.fallback_score: list[float] = []
        self.smoothed_totals: np.ndarray | None = None
        """A moving average of the estimated return and costs."""

    def record_iterate(
        self, agent: Agent, phase: Phase, estimate: EpisodeEstimate | None, constraints: Sequence[Constraint]
    ) -> None:
        """Consider `agent`, which is about to be updated in `phase` towards the targets of `constraints`."""
        if phase.is_relaxing:
            self.anchor = self.anchor or AgentWeights.copy_from(agent)
            return
        self.anchor = None  # An extended run leaves the relaxation, and reaches a new anchor.
        if not estimate:
            return
        previous = estimate.totals if self.smoothed_totals is None else self.smoothed_totals
        self.smoothed_totals = _ESTIMATE_DECAY * previous + (1 - _ESTIMATE_DECAY) * estimate.totals
        # The average alone would lag a rising cost, and the latest estimate alone would select its noise.
        costs = np.maximum(self.smoothed_totals, estimate.totals)[1:].tolist()
        pairs = zip(costs, constraints, strict=True)
        excess = max((cost - constraint.target) / (constraint.limit or 1) for cost, constraint in pairs)
        # The highest return within the targets, or else the lowest excess.
        if (score := [-max(excess, 0.0), float(self.smoothed_totals[0])]) > self.fallback_score:
            self.fallback, self.fallback_score = AgentWeights.copy_from(agent), score

    def list_vertices(self, last_iterate: Agent) -> dict[float, AgentWeights]:
        """Return the weights by position. A run that ended before the relaxation has its last iterate as the anchor."""
        last = AgentWeights.copy_from(last_iterate)
        vertices = {ANCHOR: self.anchor, LAST_ITERATE: last} if self.anchor else {ANCHOR: last}
        return {FALLBACK: self.fallback, **vertices} if self.fallback else vertices

    def state_dict(self) -> dict[str, Any]:
        weights = {"fallback": self.fallback, "anchor": self.anchor}
        scores = {"fallback_score": self.fallback_score, "smoothed_totals": self.smoothed_totals}
        return {key: value and value._asdict() for key, value in weights.items()} | scores

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.fallback, self.anchor = (state[key] and AgentWeights(**state[key]) for key in ("fallback", "anchor"))
        self.fallback_score, self.smoothed_totals = state["fallback_score"], state["smoothed_totals"]


def create_agent_at(position: float, vertices: dict[float, AgentWeights], template: Agent) -> Agent:
    """Return a copy of `template` with the weights at `position` of the path through `vertices`, or beyond it."""
    agent = copy.deepcopy(template)
    if position in vertices:
        vertices[position].load_into(agent)
    else:
        start = FALLBACK if position < ANCHOR else ANCHOR
        vertices[start].interpolate_to(vertices[start + 1], position - start).load_into(agent)
    return agent
