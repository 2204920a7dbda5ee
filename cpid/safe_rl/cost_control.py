"""The constraints' part of an iteration: measure each cost, set its target, and update its multiplier."""

import math
from typing import Any, NamedTuple

import numpy as np

from cpid.safe_rl import factories
from cpid.safe_rl.calibration import RELAXED_MARGIN_FRACTION, compute_margin, get_initial_margin
from cpid.safe_rl.columns import add_suffix
from cpid.safe_rl.config import ConstrainedConfig, CostMeasure, LagrangianConfig
from cpid.safe_rl.cost_estimator import EpisodeCostEstimator, EpisodeEstimate
from cpid.safe_rl.evaluation import predict_test_count
from cpid.safe_rl.limits import CostLimit
from cpid.safe_rl.rollout import Rollout
from cpid.safe_rl.schedule import Phase
from cpid.safe_rl.settings import DEFAULT_COST_LIMIT, DeepRlSettings
from cpid.safe_rl.tail_cost import TailSurrogate

_RECENT_FRACTION = 0.05
_RECENT_EPISODES, _RECENT_TAIL_EPISODES, _MAX_RECENT_EPISODES = 500, 25, 100_000
"""The history holds the first number of episodes, or as many as have the second number in their tail."""
_EVENT_SIZE_DECAY = 0.9
_MAX_INTEGRAL_SCALE = 4.0


class ControlStep(NamedTuple):
    rollout: Rollout
    """With the costs to learn from, which under a tail measure are the surrogates."""
    estimate: EpisodeEstimate | None
    """Of the env's own return and costs."""


class CostControl:
    """Owns a run's constraints. `max_episode_cost` bounds every cost of the env, if it is known."""

    def __init__(self, settings: DeepRlSettings, max_episode_cost: float | None) -> None:
        self.settings, self.max_episode_cost = settings, max_episode_cost
        self.config = settings.algo if isinstance(settings.algo, ConstrainedConfig) else None
        self.constraints = [factories.create_constraint(settings, limit) for limit in settings.limits.values()]
        count = len(self.constraints)
        self.estimator = EpisodeCostEstimator(1 + count * (1 + settings.observes_accumulated_cost))
        self.episode_length: float | None = None
        """The latest estimate, in env steps."""
        self.recent_estimates: list[list[float]] = []
        """For each of the last iterations: its step count, its batch's size in episodes, and each J_k."""
        self.episode_costs = np.zeros((0, count))
        """Of the latest finished episodes, as (episode, constraint)."""
        self.event_moments = np.zeros((2, count))
        """Moving averages of a batch's Σ |c| and Σ c², whose ratio is the size of a typical cost event."""
        self.steps_per_event = 0.0
        """Of the rarest cost, at its target or at its latest estimate if that is higher."""

    def update(self, rollout: Rollout, step_count: int, phase: Phase, max_step_costs: np.ndarray) -> ControlStep:
        """Take the batch that follows `step_count` steps. `max_step_costs` are the highest so far."""
        self._record_episodes(rollout)
        limits, count = self._create_limits(max_step_costs), len(self.constraints)
        columns, surrogates = rollout.rewards_and_costs, []
        if self.settings.observes_accumulated_cost:
            surrogates = list(map(TailSurrogate, limits, self.episode_costs.T, strict=True))
            surrogate_costs = [
                surrogate.compute_step_costs(columns[..., 1 + index], rollout.accumulated_costs[..., index])
                for index, surrogate in enumerate(surrogates)
            ]
            columns = np.dstack([columns, *surrogate_costs])
        estimate = self.estimator.update(rollout._replace(rewards_and_costs=columns))
        if surrogates:
            rollout = rollout._replace(rewards_and_costs=np.dstack([columns[..., 0], columns[..., -count:]]))
        if not estimate:
            for constraint in self.constraints:
                constraint.update(None, step_count)
            return ControlStep(rollout, None)

        learned_costs, estimate = estimate.totals[-count:], estimate._replace(totals=estimate.totals[: 1 + count])
        self._record_estimate(estimate, rollout, step_count)
        learned_targets = []
        for index, (constraint, limit) in enumerate(zip(self.constraints, limits, strict=True)):
            cost, scale = float(estimate.totals[1 + index]), self._get_target_scale(limit, index, phase)
            if surrogates:
                target = surrogates[index].compute_target(scale * limit.threshold)
                # The constraint sees the env's own cost, with a target that gives it the surrogate's error.
                constraint.set_target(cost - learned_costs[index] + target, *self._get_gain_scales(limit, target))
            else:
                constraint.target_scale = scale
            constraint.update(cost, step_count, phase.progress_remaining, freeze=phase.is_warm_up)
            learned_targets.append(target if surrogates else constraint.target)
        if self.config and self.config.min_cost_events:
            self._count_steps_per_event(rollout, np.maximum(learned_costs, learned_targets))
        return ControlStep(rollout, estimate)

    def _record_episodes(self, rollout: Rollout) -> None:
        risk_level = self.settings.risk_level or 1
        size = min(max(_RECENT_EPISODES, math.ceil(_RECENT_TAIL_EPISODES / risk_level)), _MAX_RECENT_EPISODES)
        finished = rollout.accumulated_costs[rollout.done]
        for constraint, costs in zip(self.constraints, finished.T, strict=True):
            constraint.report_episodes(costs)
        self.episode_costs = np.r_[self.episode_costs, finished][-max(size, len(finished)) :]

    def _record_estimate(self, estimate: EpisodeEstimate, rollout: Rollout, step_count: int) -> None:
        recent = [row for row in self.recent_estimates if row[0] >= (1 - _RECENT_FRACTION) * step_count]
        episode_count = rollout.episode_steps.size / estimate.length
        self.episode_length = estimate.length * (rollout.step_count / rollout.episode_steps.size)
        self.recent_estimates = [*recent, [step_count, episode_count, *estimate.totals[1:].tolist()]]

    def _get_target_scale(self, limit: CostLimit, index: int, phase: Phase) -> float:
        if not (config := self.config):
            return 1.0
        if not config.calibrate:
            return 1 - config.margin
        if (margin := config.calibration_margin) is None:
            test_count = predict_test_count(self.settings.total_steps, self.episode_length, self.settings.algo)
            margin = compute_margin(limit, self.episode_costs[:, index], self.max_episode_cost, test_count)
            margin = max(margin, get_initial_margin(phase))
        return (1 - config.margin) * (1 - margin * (RELAXED_MARGIN_FRACTION if phase.is_relaxing else 1))

    def _get_gain_scales(self, limit: CostLimit, target: float) -> tuple[float, float]:
        """Return factors on the error and on K_I. The gains suit the limit, and the surrogate's `target` is lower."""
        ratio = (limit.value or DEFAULT_COST_LIMIT) / target if target > 0 else 1.0
        if isinstance(self.config, LagrangianConfig) and self.config.scale_gains:
            return ratio, 1.0
        # Without `scale_gains` nothing caps the integral's error, which is large at first.
        return 1.0, min(max(ratio, 1.0), _MAX_INTEGRAL_SCALE)

    def _count_steps_per_event(self, rollout: Rollout, episode_costs: np.ndarray) -> None:
        costs = rollout.rewards_and_costs[..., 1:].reshape(-1, len(self.constraints))
        moments = np.array([abs(costs).sum(0), (costs * costs).sum(0)])
        self.event_moments = np.where(moments[0], _EVENT_SIZE_DECAY * self.event_moments + moments, self.event_moments)
        denominators = self.event_moments[0] * episode_costs
        episodes = np.divide(self.event_moments[1], denominators, out=np.zeros(costs.shape[1]), where=denominators > 0)
        self.steps_per_event = float(episodes.max() * (self.episode_length or 0))

    def _create_limits(self, max_step_costs: np.ndarray) -> list[CostLimit]:
        measure = self.settings.cost_measure, self.settings.risk_level
        pairs = zip(self.constraints, max_step_costs.tolist(), strict=True)
        return [CostLimit(constraint.limit, max_step_cost, [], *measure) for constraint, max_step_cost in pairs]

    def get_limits(self, max_step_costs: np.ndarray) -> dict[str, CostLimit]:
        """Return the limits by name, with training's last estimates of their measure."""
        limits = {}
        for index, (name, limit) in enumerate(
            zip(self.settings.limits, self._create_limits(max_step_costs), strict=True)
        ):
            if limit.measure == CostMeasure.MEAN:
                estimates = [[costs[index], episode_count] for _, episode_count, *costs in self.recent_estimates]
            else:
                costs = self.episode_costs[:, index]
                estimates = [[limit.compute_measure(costs), len(costs)]] if len(costs) else []
            limits[name] = limit._replace(recent_estimates=estimates)
        return limits

    def compute_relative_cost_std(self) -> float:
        """Return `TrainingStatistics.relative_cost_std`."""
        pairs = zip(self._create_limits(np.zeros(len(self.constraints))), self.episode_costs.T, strict=True)
        return max(
            limit.compute_values(costs)[0].std() / limit.threshold if len(costs) > 1 and limit.threshold else math.inf
            for limit, costs in pairs
        )

    def get_metrics(self, estimate: EpisodeEstimate | None) -> list[list[dict[str, Any]]]:
        """Return each constraint's groups of columns."""
        groups, limits = [], self._create_limits(np.zeros(len(self.constraints)))
        for index, name in enumerate(self.settings.limits):
            constraint, limit, costs = self.constraints[index], limits[index], self.episode_costs[:, index]
            measured: dict[str, Any] = {"cost": estimate and float(estimate.totals[1 + index])}
            if limit.measure != CostMeasure.MEAN:
                measured[CostMeasure(limit.measure).key] = limit.compute_measure(costs) if len(costs) else None
            if f"target_{name}" not in self.settings.limits:  # That cost has the same column.
                measured["cost_target"] = estimate and constraint.target
            groups.append([add_suffix(columns, name) for columns in (measured, constraint.get_metrics())])
        return groups

    def state_dict(self) -> dict[str, Any]:
        return {
            "episode_length": self.episode_length,
            "recent_estimates": self.recent_estimates,
            "constraints": [constraint.state_dict() for constraint in self.constraints],
            "cost_estimator": self.estimator.state_dict(),
            "episode_costs": self.episode_costs,
            "event_moments": self.event_moments,
            "steps_per_event": self.steps_per_event,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.episode_length, self.recent_estimates = state["episode_length"], state["recent_estimates"]
        for constraint, constraint_state in zip(self.constraints, state["constraints"], strict=True):
            constraint.load_state_dict(constraint_state)
        self.estimator.load_state_dict(state["cost_estimator"])
        self.episode_costs, self.event_moments = state["episode_costs"], state["event_moments"]
        self.steps_per_event = state["steps_per_event"]
