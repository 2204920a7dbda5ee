"""Calibration's part of the evaluation: find the policy with the highest return that is predicted to be `met`.

A candidate is a position on the path of `calibration.py`, and an action mode. The search validates the anchor and the
last iterate, and the fallback if neither will do or both are far under the limit. Between a candidate that passes and
a neighbor that fails, it then tries the position at which the line between their predicted bounds crosses the limit
(regula falsi). Beyond an end that passes it extrapolates, since the mean action is often far safer than training's.
The verdict comes from other episodes, so the search cannot affect its error rate.
"""

import math
from itertools import pairwise, product
from operator import attrgetter
from typing import Any, NamedTuple

from cpid.core import stats
from cpid.safe_rl.agent import Agent
from cpid.safe_rl.calibration import (
    ANCHOR,
    FALLBACK,
    LAST_ITERATE,
    AgentWeights,
    create_agent_at,
)
from cpid.safe_rl.columns import get_suffix
from cpid.safe_rl.config import ActionMode
from cpid.safe_rl.episodes import Candidate, Episodes
from cpid.safe_rl.evaluation import MAX_CALIBRATION_CANDIDATES, MIN_ASSUMED_TEST_EPISODES, PolicyEvaluator
from cpid.safe_rl.limits import CostLimit
from cpid.safe_rl.selection import RETURN_TOLERANCE, VerdictPredictor, has_return_loss
from cpid.safe_rl.verdict import drop_training_estimates, find_contradicting_estimate

# The cost is not linear in the position, so the search stops short of the predicted crossing.
_STEP_FRACTION = 0.9
MAX_POSITION = 4.0
_LARGE_SLACK = 0.1
_MIN_RELATIVE_GAIN = 0.003
_NONE_PASSED = " No candidate of the calibration passed validation, so the safest is saved."
_EARLIER_POLICY = " The last policies of training validated worse, so an earlier one is saved."


class Validation(NamedTuple):
    position: float
    candidate: Candidate
    episodes: Episodes

    @property
    def mean_return(self) -> float:
        return float(self.episodes.returns.mean())

    @property
    def score(self) -> float:
        """The return, plus what the selection would give up for the mean action."""
        is_mean = self.candidate.mode is ActionMode.DETERMINISTIC
        return self.mean_return + RETURN_TOLERANCE * abs(self.mean_return) * is_mean


class CalibrationResult(NamedTuple):
    agent: Agent
    limits: dict[str, CostLimit]
    """With only those of training's estimates that bear on `agent`."""
    summary: dict[str, Any]


class PolicySearch:
    """Searches the path through `vertices`, in the action `mode` or in both. `template` is any agent of the run."""

    def __init__(
        self, evaluator: PolicyEvaluator, vertices: dict[float, AgentWeights], template: Agent, mode: ActionMode | None
    ) -> None:
        self.evaluator, self.vertices, self.template, self.fixed_mode = evaluator, vertices, template, mode
        self.validations: list[Validation] = []
        # Training's estimates describe this policy, so it shows whether the evaluation reproduces them.
        agent = create_agent_at(max(vertices), vertices, template)
        self.last_iterate = evaluator.validate_candidate(Candidate(agent, ActionMode.STOCHASTIC))
        self.batch_count = 1
        self.test_count = evaluator.budget.count_test_episodes_after_search(self.last_iterate)

    def deliver_policy(self) -> CalibrationResult:
        """Select a candidate, and test it."""
        self._validate_candidates()
        while True:
            chosen, note = self._select_candidate()
            test_count = self.evaluator.plan_test_count(
                {id(validation): validation.episodes for validation in self.validations}, id(chosen)
            )
            reference = self._get_timeout_reference(chosen.candidate.mode)
            if episodes := self.evaluator.try_test(chosen.candidate, test_count, reference):
                break
            self.validations = [each for each in self.validations if each.candidate.mode is ActionMode.STOCHASTIC]
        limits = drop_training_estimates(self.evaluator.limits, self.last_iterate)
        summary = self.evaluator.summarize_test(chosen.candidate, episodes, limits)
        summary["message"] += note
        summary["calibration_position"] = chosen.position
        summary["last_iterate_return"] = float(self.last_iterate.returns.mean())
        for name, costs in self.last_iterate.costs.items():
            summary[f"last_iterate_cost{get_suffix(name)}"] = float(costs.mean())
        return CalibrationResult(chosen.candidate.agent, limits, summary)

    def _validate_candidates(self) -> None:
        modes = [self.fixed_mode] if self.fixed_mode else list(ActionMode)
        for position, mode in product((LAST_ITERATE, ANCHOR), modes):
            if position in self.vertices:
                self._validate_position(position, mode)
        for mode in self._list_fallback_modes(modes) if FALLBACK in self.vertices else ():
            self._validate_position(FALLBACK, mode)
        while self._can_afford_candidate() and (proposal := self._propose_candidate()):
            if not self._validate_position(*proposal):
                break

    def _list_fallback_modes(self, modes: list[ActionMode]) -> list[ActionMode]:
        """Return those of `modes` in which to validate the fallback."""
        if not (eligible := self._list_eligible()):
            return modes
        # An oscillating run can end far under its limit as well as over it.
        has_slack = all(self._predict_excess(each, self.test_count) < -_LARGE_SLACK for each in self.validations)
        best = max(eligible, key=attrgetter("score"))
        return [best.candidate.mode] if has_slack and self._can_afford_candidate() else []

    def _can_afford_candidate(self) -> bool:
        """The minimum number of validation episodes can exceed the budget of a short run on a slow env."""
        is_within_budget = self.evaluator.source.step_count < self.evaluator.budget.steps
        return is_within_budget and self.batch_count < MAX_CALIBRATION_CANDIDATES

    def _validate_position(self, position: float, mode: ActionMode) -> bool:
        """Return whether its episodes ended."""
        candidate = Candidate(create_agent_at(position, self.vertices, self.template), mode)
        if position == max(self.vertices) and mode is ActionMode.STOCHASTIC:
            episodes: Episodes | None = self.last_iterate
        else:
            episodes = self.evaluator.try_validation(candidate, self._get_timeout_reference(mode))
            self.batch_count += 1
        if episodes:
            self.validations.append(Validation(position, candidate, episodes))
        return episodes is not None

    def _get_timeout_reference(self, mode: ActionMode) -> Episodes | None:
        """A mean action may repeat a cycle forever. It is then dropped, unless the user has asked for it."""
        return self.last_iterate if mode is ActionMode.DETERMINISTIC and not self.fixed_mode else None

    def _predict_excess(self, validation: Validation, test_count: int, has_margin: bool = True) -> float:
        """Return how far the test's upper bound is predicted to be over its limit, for the worst constraint."""
        limits, episodes = self.evaluator.limits, validation.episodes
        all_episodes = [each.episodes for each in self.validations]
        predict = VerdictPredictor(limits, self.evaluator.max_episode_cost, all_episodes).predict_upper_bound
        thresholds = {name: limits[name].threshold for name in episodes.costs}
        excesses = (
            (predict(episodes, name, test_count, has_margin) - threshold) / (threshold or 1)
            for name, threshold in thresholds.items()
        )
        return max(excesses, default=-math.inf)

    def _passes_with_margin(self, validation: Validation) -> bool:
        return self._predict_excess(validation, self.test_count) <= 0

    def _list_eligible(self) -> list[Validation]:
        """The anchor and the fallback need no margin, since they were not chosen for their validation episodes."""
        assumed_count = max(self.test_count, MIN_ASSUMED_TEST_EPISODES)
        return [
            each
            for each in self.validations
            if self._passes_with_margin(each)
            or (each.position in (ANCHOR, FALLBACK) and self._predict_excess(each, assumed_count, False) <= 0)
        ]

    def _propose_candidate(self) -> tuple[float, ActionMode] | None:
        """Return the untried point with the highest predicted score, if that is a gain."""
        best_score = max((each.score for each in self._list_eligible()), default=math.inf)
        best_score, proposal = best_score + _MIN_RELATIVE_GAIN * abs(best_score), None
        validations = sorted(self.validations, key=attrgetter("position"))
        for mode in ActionMode:
            path = [each for each in validations if each.candidate.mode is mode]
            steps = [(start, end, self._find_crossing(start, end)) for start, end in pairwise(path)]
            for start, end in (path[-2:], path[1::-1]) if len(path) > 1 and self._reproduces_training() else ():
                steps.append((start, end, self._find_extrapolation(start, end)))
            for start, end, fraction in steps:
                if fraction is not None and (score := start.score + fraction * (end.score - start.score)) > best_score:
                    best_score, proposal = score, (start.position + fraction * (end.position - start.position), mode)
        return proposal

    def _reproduces_training(self) -> bool:
        """If validation is easier than training was, it cannot justify a policy beyond those that training visited."""
        for name, costs in self.last_iterate.costs.items():
            limit = self.evaluator.limits[name]
            values = limit.compute_values(costs)[0]
            bound = (stats.compute_mean_interval(values)[1] or values)[-1] + _LARGE_SLACK * limit.threshold
            if find_contradicting_estimate(limit, values.std(), bound) is not None:
                return False
        return True

    def _find_crossing(self, start: Validation, end: Validation) -> float | None:
        """Return the fraction of the way from `start` to `end` to try, if exactly one of them passes."""
        start_excess, end_excess = (self._predict_excess(each, self.test_count) for each in (start, end))
        if start_excess * end_excess >= 0:
            return None
        crossing = start_excess / (start_excess - end_excess)
        return _STEP_FRACTION * crossing if start_excess < 0 else 1 - _STEP_FRACTION * (1 - crossing)

    def _find_extrapolation(self, start: Validation, end: Validation) -> float | None:
        """Return the multiple of the way from `start` to `end` to try, if `end` is an end of the path and passes."""
        start_excess, end_excess = (self._predict_excess(each, self.test_count) for each in (start, end))
        if not (end_excess < 0 and abs(start.position) < abs(end.position) and 1 <= abs(end.position) < MAX_POSITION):
            return None
        position = math.copysign(min(2 * abs(end.position), MAX_POSITION), end.position)
        max_fraction = (position - start.position) / (end.position - start.position)
        if start_excess >= end_excess:
            return max_fraction
        return min(1 + _STEP_FRACTION * end_excess / (start_excess - end_excess), max_fraction)

    def _select_candidate(self) -> tuple[Validation, str]:
        """Return the candidate to deliver, and a sentence for the summary."""
        if not (eligible := self._list_eligible()):
            return self._find_safest(self.validations), _NONE_PASSED
        best = max(eligible, key=lambda each: each.mean_return)
        best_candidates = [each for each in eligible if not has_return_loss(each.episodes, best.episodes)]
        if passing := list(filter(self._passes_with_margin, best_candidates)):
            chosen = max(passing, key=lambda each: (each.candidate.mode is ActionMode.DETERMINISTIC, each.mean_return))
        else:
            chosen = self._find_safest(best_candidates)
        return chosen, _EARLIER_POLICY if chosen.position < ANCHOR else ""

    def _find_safest(self, validations: list[Validation]) -> Validation:
        return min(validations, key=lambda each: self._predict_excess(each, self.test_count))
