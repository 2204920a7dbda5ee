"""The final evaluation: validate the candidates, select one, and test it once on fresh episodes.

The test's size is fixed before it starts, and the verdict is computed once. So the probability of a wrong "met" is
that of a single bound, 2.5%, however the candidate and the size were chosen.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from cpid.core import stats
from cpid.safe_rl.agent import Agent
from cpid.safe_rl.config import ActionMode, DeepRlConfig
from cpid.safe_rl.env_factory import BuiltinEnvFactory, EnvFactory
from cpid.safe_rl.episodes import (
    TEST,
    VALIDATION,
    Candidate,
    EpisodeRunner,
    Episodes,
    EpisodeTimeoutError,
    ProgressCallback,
    Stage,
)
from cpid.safe_rl.limits import CostLimit
from cpid.safe_rl.selection import VerdictPredictor, has_return_loss, is_safe_substitute
from cpid.safe_rl.verdict import drop_training_estimates, format_cost_label, summarize_episodes

_MAX_STEP_BUDGET = 1_000_000
_VALIDATION_BUDGET_FRACTION = 0.1
"""For each candidate."""
MAX_CALIBRATION_CANDIDATES = 8
# A calibrated policy can be only as close to its limit as the episodes resolve, so it gets more of them.
_MAX_CALIBRATION_STEP_BUDGET, _MAX_CALIBRATION_EPISODES_PER_BASE = 8_000_000, 60
_CALIBRATION_VALIDATION_FRACTION, _CALIBRATION_EPISODE_FACTOR = 0.06, 5
_TYPICAL_TEST_FRACTION = 0.7
"""Of the budget, after a search that validates five candidates."""
_VALIDATION_RESOLUTION = 0.05
"""The standard error, relative to the threshold, beyond which more validation episodes gain little."""
# A smaller test may be unable to say "met" of any policy, which is no reason to save a worse one.
MIN_ASSUMED_TEST_EPISODES = 1000
_MIN_VALIDATION_EPISODES, _MIN_TEST_EPISODES, _OFFICIAL_TEST_EPISODES = 8, 40, 20
_TEST_EPISODES_PER_VALIDATION_EPISODE = 8
_BASE_EPISODES, _MAX_EPISODES_PER_BASE = 100, 20
# With this many episodes, a crash of probability 1 in 1,000 almost surely occurs, whatever it costs.
_RARE_COST_EPISODES, _RARE_COST_STEP_BUDGET = 4000, 40_000
_VARIABLE_LENGTH_MARGIN = 1.25
_MIN_VALIDATION_ROUNDS = 4
"""With fewer episodes for each env, most steps would be spent waiting for the longest episode."""
# A mean action can repeat a cycle that sampling would leave. These multiply the longest episode seen before.
_VALIDATION_TIMEOUT_FACTOR, _TEST_TIMEOUT_FACTOR = 5, 100
_MAX_TEST_TIMEOUT = 100_000
"""Beyond this many steps a user's env without a time limit raises an error."""


class TrainingStatistics(NamedTuple):
    """What the evaluation uses of a run's training."""

    limits: Mapping[str, CostLimit]
    steps: int
    episodes_per_env: int
    episode_length: float | None
    """The latest estimate of the mean, in env steps, if there is one."""
    relative_cost_std: float = math.inf
    """The highest standard deviation of a measure's values over the recent episodes, relative to its threshold."""


class EpisodeSource(Protocol):
    """An `EpisodeRunner`, or a simulation of one."""

    step_count: int

    @property
    def has_time_limit(self) -> bool: ...

    def round_down(self, episode_count: int) -> int: ...

    def run_batch(self, candidate: Candidate, episode_count: int, stage: Stage, max_length: float) -> Episodes: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class EvaluationBudget:
    """Sizes the batches of episodes to take at most `steps` env steps, unless `fixed_test_count` is given."""

    steps: int
    episode_length: float | None
    fixed_test_count: int | None = None
    is_time_limit: bool = False
    """Whether `episode_length` is the maximum, at which every episode is then budgeted, instead of an estimate."""
    is_calibrating: bool = False
    relative_cost_std: float = math.inf

    @property
    def validation_count(self) -> int:
        """The number of validation episodes for each candidate."""
        factor = _CALIBRATION_EPISODE_FACTOR if self.is_calibrating else 1
        if count := self.fixed_test_count:
            return min(count, max(factor * count // _TEST_EPISODES_PER_VALIDATION_EPISODE, _MIN_VALIDATION_EPISODES))
        if not (length := self.episode_length):
            return _MIN_VALIDATION_EPISODES
        fraction = _CALIBRATION_VALIDATION_FRACTION if self.is_calibrating else _VALIDATION_BUDGET_FRACTION
        affordable_count = int(fraction * self.steps / length)
        base_count, useful_count = _get_base_count(length), (self.relative_cost_std / _VALIDATION_RESOLUTION) ** 2
        count = int(min(max(useful_count, base_count), factor * base_count))
        return max(min(affordable_count, count), _MIN_VALIDATION_EPISODES)

    def count_test_episodes_after_search(self, validation: Episodes) -> int:
        """Return the largest test that remains affordable if calibration validates all of its candidates."""
        return self.list_test_counts(validation, MAX_CALIBRATION_CANDIDATES * validation.step_count)[-1]

    def list_test_counts(self, validation: Episodes, spent_steps: int) -> list[int]:
        """Return the sizes that the test of a candidate with these `validation` episodes may have, ascending."""
        if self.fixed_test_count:
            return [self.fixed_test_count]
        lengths = validation.lengths
        margin = _VARIABLE_LENGTH_MARGIN if lengths.min() < lengths.max() else 1
        steps_per_episode = (self.is_time_limit and self.episode_length) or margin * validation.step_count / len(
            lengths
        )
        affordable_count = int((self.steps - spent_steps) / steps_per_episode)
        base_count = _get_base_count(lengths.mean())
        factor = _MAX_CALIBRATION_EPISODES_PER_BASE if self.is_calibrating else _MAX_EPISODES_PER_BASE
        max_count = max(min(affordable_count, factor * base_count), _MIN_TEST_EPISODES)
        doubling_count = math.ceil(math.log2(max_count / base_count))
        return [*(base_count * 2**power for power in range(doubling_count)), max_count]


def _get_base_count(episode_length: float) -> int:
    return int(max(_BASE_EPISODES, min(_RARE_COST_EPISODES, _RARE_COST_STEP_BUDGET / episode_length)))


def predict_test_count(total_steps: int, episode_length: float | None, config: DeepRlConfig) -> int:
    """Return the size of test for which a calibrating run of `total_steps` should leave its margin."""
    affordable_count = _TYPICAL_TEST_FRACTION * min(total_steps, _MAX_CALIBRATION_STEP_BUDGET) / (episode_length or 1)
    return max(config.eval_episodes or int(affordable_count), MIN_ASSUMED_TEST_EPISODES)


@dataclass
class PolicyEvaluator:
    """Evaluates policies against `limits`. `max_episode_cost` bounds every cost of the env, if it is known."""

    source: EpisodeSource
    limits: Mapping[str, CostLimit]
    max_episode_cost: float | None
    budget: EvaluationBudget

    def evaluate_agent(self, agent: Agent, mode: ActionMode | None, is_constrained: bool) -> dict[str, Any]:
        """Return the summary of `agent` in the action `mode`, or if that is None, in the one that validation selects.

        Unless `is_constrained`, costs have no part in the selection.
        """
        sampled, mean = Candidate(agent, ActionMode.STOCHASTIC), Candidate(agent, ActionMode.DETERMINISTIC)
        if mode is ActionMode.STOCHASTIC and self.budget.fixed_test_count:
            return self.summarize_test(sampled, self.run_test(sampled, self.budget.fixed_test_count), self.limits)
        validations = self.validate_modes(agent, mode)
        baseline, alternative = validations[ActionMode.STOCHASTIC], validations.get(ActionMode.DETERMINISTIC)
        if alternative and (mode or self._prefers_mean_action(alternative, baseline, is_constrained)):
            test_count = self.plan_test_count(validations, ActionMode.DETERMINISTIC)
            if episodes := self.try_test(mean, test_count, None if mode else alternative):
                return self.summarize_test(mean, episodes, drop_training_estimates(self.limits, baseline))
            alternative = None
        episodes = self.run_test(sampled, self.plan_test_count(validations, ActionMode.STOCHASTIC))
        results = self.summarize_test(sampled, episodes, self.limits)
        if not mode:
            results["message"] += _describe_rejected_mean_action(alternative)
        return results

    def validate_modes(self, agent: Agent, mode: ActionMode | None) -> dict[ActionMode, Episodes]:
        """Return paired validation episodes of the sampling policy, and of the mean action unless `mode` excludes it.

        Without `mode`, the mean action is omitted if one of its episodes takes far longer than sampled ones do.
        """
        validations = {ActionMode.STOCHASTIC: self.validate_candidate(Candidate(agent, ActionMode.STOCHASTIC))}
        if mode is not ActionMode.STOCHASTIC:
            reference = None if mode else validations[ActionMode.STOCHASTIC]
            if episodes := self.try_validation(Candidate(agent, ActionMode.DETERMINISTIC), reference):
                validations[ActionMode.DETERMINISTIC] = episodes
        return validations

    def validate_candidate(self, candidate: Candidate, timeout: float = math.inf) -> Episodes:
        count = self.source.round_down(self.budget.validation_count)
        return self.source.run_batch(candidate, count, VALIDATION, timeout)

    def try_validation(self, candidate: Candidate, reference: Episodes | None) -> Episodes | None:
        """Return validation episodes, or None if one takes far longer than the `reference` episodes."""
        if reference is None:
            return self.validate_candidate(candidate)
        lengths = reference.lengths
        with suppress(EpisodeTimeoutError):
            timeout = max(_VALIDATION_TIMEOUT_FACTOR * lengths.max(), self.budget.steps / 2 / len(lengths))
            return self.validate_candidate(candidate, timeout)
        return None

    def plan_test_count(self, validations: Mapping[Any, Episodes], key: Any) -> int:
        """Return the smallest test size that is predicted to decide the verdict of candidate `key`, or the largest."""
        if self.budget.fixed_test_count:
            return self.budget.fixed_test_count
        episodes, predictor = validations[key], self._create_predictor(list(validations.values()))
        *counts, max_count = self.budget.list_test_counts(episodes, self.source.step_count)
        # Predicting for half the size leaves room for the test's own sampling error.
        decisive_counts = (count for count in counts if predictor.predict_verdict(episodes, count // 2) != "borderline")
        return self.source.round_down(next(decisive_counts, max_count))

    def run_test(self, candidate: Candidate, episode_count: int) -> Episodes:
        return self.source.run_batch(candidate, episode_count, TEST, math.inf)

    def try_test(self, candidate: Candidate, episode_count: int, reference: Episodes | None) -> Episodes | None:
        """Return test episodes, or None if one seems endless beside the `reference` episodes."""
        if reference is None or self.source.has_time_limit:
            return self.run_test(candidate, episode_count)
        timeout = min(_TEST_TIMEOUT_FACTOR * reference.lengths.max(), _MAX_TEST_TIMEOUT)
        with suppress(EpisodeTimeoutError):
            return self.source.run_batch(candidate, episode_count, TEST, timeout)
        return None

    def _prefers_mean_action(self, mean: Episodes, sampled: Episodes, is_constrained: bool) -> bool:
        if has_return_loss(mean, sampled):
            return False
        test_count = self.budget.list_test_counts(mean, self.source.step_count)[-1]
        return not is_constrained or is_safe_substitute(
            mean, sampled, self._create_predictor([mean, sampled]), test_count
        )

    def _create_predictor(self, all_episodes: Sequence[Episodes]) -> VerdictPredictor:
        return VerdictPredictor(self.limits, self.max_episode_cost, all_episodes)

    def summarize_test(
        self, candidate: Candidate, episodes: Episodes, limits: Mapping[str, CostLimit]
    ) -> dict[str, Any]:
        results = summarize_episodes(episodes, limits, self.max_episode_cost, candidate.mode)
        return results | {"evaluation_steps": self.source.step_count}

    def close(self) -> None:
        self.source.close()


def _describe_rejected_mean_action(validation: Episodes | None) -> str:
    if validation is None:
        return " The saved policy samples its actions, because an episode with mean actions timed out."
    means = {"return": validation.returns} | {
        format_cost_label(name): costs for name, costs in validation.costs.items()
    }
    figures = ", ".join(f"{label} {stats.format_interval(values.mean(), None)}" for label, values in means.items())
    return f" The saved policy samples its actions; in validation, mean actions had {figures}."


def create_evaluator(
    env_factory: EnvFactory,
    training: TrainingStatistics,
    *,
    episode_count: int | None,
    num_envs: int,
    threads: int,
    seed: int,
    report_progress: ProgressCallback | None = None,
    is_calibrating: bool = False,
) -> PolicyEvaluator:
    """Return an evaluator, which the caller must close. `episode_count` fixes the size of its test."""
    builtin = env_factory if isinstance(env_factory, BuiltinEnvFactory) else None
    if builtin and builtin.engine == "official":
        budget = EvaluationBudget(0, None, episode_count or _OFFICIAL_TEST_EPISODES)
    else:
        # Envs that finish early keep stepping, and on the fast engine a batch is usually one round.
        length = builtin.time_limit if builtin else training.episode_length
        steps = min(training.steps, _MAX_CALIBRATION_STEP_BUDGET if is_calibrating else _MAX_STEP_BUDGET)
        budget = EvaluationBudget(
            steps, length, episode_count, bool(builtin), is_calibrating, training.relative_cost_std
        )
    max_num_envs = budget.validation_count
    if not budget.fixed_test_count:
        max_num_envs = max(max_num_envs // _MIN_VALIDATION_ROUNDS, _MIN_VALIDATION_EPISODES)
    num_envs, cost_names = min(num_envs, max_num_envs), list(training.limits)
    runner = EpisodeRunner(env_factory, cost_names, num_envs, training.episodes_per_env, threads, seed, report_progress)
    return PolicyEvaluator(runner, training.limits, env_factory.max_episode_cost, budget)
