"""Scores a stored policy, or a user's callable, on the env and against the limits that given settings name."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, MultiDiscrete

from cpid.core.errors import UserError
from cpid.core.hashing import UNHASHABLE
from cpid.core.resources import get_core_count
from cpid.envs.batched import BatchedEnv
from cpid.envs.spaces import SpaceFlattener
from cpid.safe_rl.columns import get_suffix
from cpid.safe_rl.config import ActionMode, CostMeasure, LagrangianConfig
from cpid.safe_rl.controller import ControllerAgent
from cpid.safe_rl.dataset import DatasetWriter
from cpid.safe_rl.env_config import FunctionEnvConfig
from cpid.safe_rl.env_factory import create_env_factory
from cpid.safe_rl.episodes import TEST, Candidate, EpisodeRunner, Episodes, ProgressCallback
from cpid.safe_rl.evaluation import PolicyEvaluator, TrainingStatistics, create_evaluator
from cpid.safe_rl.inference import SavedPolicy
from cpid.safe_rl.limits import CostLimit
from cpid.safe_rl.settings import DeepRlSettings
from cpid.safe_rl.trust import require_trusted_settings
from cpid.safe_rl.verdict import drop_training_estimates, summarize_episodes

_OFFICIAL_NUM_ENVS = 4
_CONTROLLER_STEP_BUDGET = 400_000
"""Enough for a verdict of "met" on the built-in tasks, which takes 146 episodes or more of 1,000 steps."""


class Score(NamedTuple):
    summary: dict[str, Any]
    episodes: dict[str, np.ndarray]
    """By column: `return`, `cost` or each `cost_NAME`, `length` and each `info_KEY`."""


class ScoringOptions(NamedTuple):
    episode_count: int | None = None
    seed: int | None = None
    """By default, that of the settings."""
    dataset: DatasetWriter | None = None
    report_progress: ProgressCallback | None = None


class StoredPolicyScorer:
    """The policy in the `snapshot` of a run with the `stored` settings, to be evaluated under `settings`.

    Unless `trust_code` is set, it raises if the env's code could come from one of `untrusted_paths`.
    """

    def __init__(
        self,
        stored: DeepRlSettings,
        snapshot: dict[str, Any],
        settings: DeepRlSettings,
        untrusted_paths: Sequence[Path],
        trust_code: bool,
    ) -> None:
        # Spaces that the snapshot lacks come from the stored env, even if `settings` name another.
        may_make_env = None in snapshot["spaces"] and not isinstance(stored.env, FunctionEnvConfig)
        for checked_settings in [settings, stored] if may_make_env else [settings]:
            require_trusted_settings(checked_settings, untrusted_paths, trust_code)
        if stored.observes_accumulated_cost and list(settings.limits) != list(stored.limits):
            raise UserError("this policy observes its accumulated costs, so cost_limit must name the same costs")
        self.stored, self.settings, self.test_episodes = stored, settings, snapshot["test_episodes"]
        self.env_factory = create_env_factory(settings.resolve_secrets() if trust_code else settings)
        self.saved = SavedPolicy(stored.resolve_secrets() if trust_code else stored, snapshot, trust_code, may_make_env)
        self.limits = {name: self._adapt_limit(name, value) for name, value in settings.limits.items()}

    def _adapt_limit(self, name: str, value: float) -> CostLimit:
        """Training's estimates are kept only if they are of the same statistic on the same env."""
        settings = self.settings
        trained = self.saved.training.limits.get(name, CostLimit(value, 0.0, []))
        if isinstance(settings.algo, LagrangianConfig) and settings.algo.limit_changes:
            value = trained.value
        has_same_statistic = (trained.measure, trained.risk_level) == (settings.cost_measure, settings.risk_level)
        has_same_statistic &= settings.cost_measure != CostMeasure.CHANCE or value == trained.value
        estimates = trained.recent_estimates if has_same_statistic and _has_same_env(self.stored, settings) else []
        return CostLimit(value, trained.max_step_cost, estimates, settings.cost_measure, settings.risk_level)

    def score_policy(
        self, options: ScoringOptions, mode: ActionMode | None = None, with_other_mode: bool = False
    ) -> dict[ActionMode, Score]:
        """Return the score in `mode`, which defaults to the saved one and is the one that a dataset records.

        `with_other_mode` adds that in the other mode, unless that is the mean action and one of its episodes times out.
        """
        agent, mode, stored = self.saved.agent, mode or self.saved.action_mode, self.stored
        is_other_engine = self.settings.engine != stored.engine
        # A calibrated policy was selected for a test of its run's size.
        run_episode_count = None if is_other_engine else self.test_episodes or stored.algo.eval_episodes
        evaluator = create_evaluator(
            self.env_factory,
            self.saved.training._replace(limits=self.limits),
            episode_count=options.episode_count or run_episode_count,
            num_envs=_OFFICIAL_NUM_ENVS if is_other_engine else stored.num_envs,
            threads=get_core_count(),
            seed=self.settings.seed if options.seed is None else options.seed,
            report_progress=options.report_progress,
        )
        runner, is_mean = cast(EpisodeRunner, evaluator.source), mode is ActionMode.DETERMINISTIC
        runner.inspect_env = self._validate_spaces
        sampled, mean = Candidate(agent, ActionMode.STOCHASTIC), Candidate(agent, ActionMode.DETERMINISTIC)
        with closing(evaluator):
            count = evaluator.budget.fixed_test_count or evaluator.plan_test_count(
                evaluator.validate_modes(agent, mode if is_mean else stored.algo.fixed_action_mode), mode
            )
            tests = {mode: runner.run_batch(mean if is_mean else sampled, count, TEST, inf, options.dataset)}
            if is_mean and (with_other_mode or self._may_training_veto(tests[mode])):
                tests[sampled.mode] = evaluator.run_test(sampled, count)
            elif with_other_mode and (episodes := evaluator.try_test(mean, count, tests[mode])):
                tests[mean.mode] = episodes
        limits = {sampled.mode: self.limits, mean.mode: drop_training_estimates(self.limits, tests.get(sampled.mode))}
        entries = {"evaluation_steps": runner.step_count, "env": self.settings.task_name}
        entries["steps"] = self.saved.training.steps
        return {
            each: _create_score(tests[each], limits[each], evaluator.max_episode_cost, each, entries)
            for each in limits
            if each is mode or (with_other_mode and each in tests)
        }

    def _may_training_veto(self, episodes: Episodes) -> bool:
        """Whether training's estimates would change a verdict. For the mean action, sampled episodes then decide."""
        with_estimates, without_estimates = (
            summarize_episodes(episodes, limits, self.env_factory.max_episode_cost, None)
            for limits in (self.limits, drop_training_estimates(self.limits))
        )
        return with_estimates != without_estimates

    def _validate_spaces(self, env: BatchedEnv) -> None:
        policy_actions = SpaceFlattener(Box(0, 1), self.saved.action_space).flat_action_space
        expected = _describe_spaces(len(self.saved.agent.normalizer.mean), policy_actions)
        if (actual := _describe_spaces(env.observations.shape[1], env.single_action_space)) != expected:
            raise UserError(f"the policy has {expected}, but under these settings the env has {actual}")


def _describe_spaces(observation_size: int, flat_action_space: Space) -> str:
    """A Box's bounds are omitted, because the policy keeps its own."""
    actions = str(flat_action_space)
    if isinstance(flat_action_space, Box):
        actions = f"Box{flat_action_space.shape}"
    elif isinstance(flat_action_space, MultiDiscrete):
        actions = f"MultiDiscrete({flat_action_space.nvec.tolist()})"
    return f"observations of size {observation_size} and {actions} actions"


def _has_same_env(stored: DeepRlSettings, settings: DeepRlSettings) -> bool:
    first, second = (
        (
            each.engine,
            each.input_digests.get("env.function"),
            each.env.model_dump(exclude={"info_keys", "subprocesses"}),
        )
        for each in (stored, settings)
    )
    return first == second and first[1] != UNHASHABLE


def score_controller(controller: Callable[..., Any], settings: DeepRlSettings, options: ScoringOptions) -> Score:
    """Return the score of a callable from an observation to an action. Its `action_mode` is None."""
    limits = {
        name: CostLimit(value, 0.0, [], settings.cost_measure, settings.risk_level)
        for name, value in settings.limits.items()
    }
    evaluator = create_evaluator(
        create_env_factory(settings.resolve_secrets()),
        TrainingStatistics(limits, _CONTROLLER_STEP_BUDGET, 0, None),
        episode_count=options.episode_count,
        num_envs=1,
        threads=1,
        seed=settings.seed if options.seed is None else options.seed,
    )
    runner, agent = cast(EpisodeRunner, evaluator.source), ControllerAgent(controller, list(limits))
    runner.is_sequential, runner.inspect_env = True, agent.attach_env
    candidate = Candidate(agent, ActionMode.DETERMINISTIC)  # type: ignore[arg-type]
    with closing(evaluator):
        count = evaluator.budget.fixed_test_count or _plan_controller_test(evaluator, candidate)
        episodes = runner.run_batch(candidate, count, TEST, inf, options.dataset)
    entries = {"evaluation_steps": runner.step_count, "env": settings.task_name}
    return _create_score(episodes, limits, evaluator.max_episode_cost, None, entries)


def _plan_controller_test(evaluator: PolicyEvaluator, candidate: Candidate) -> int:
    """No training has measured the length of episodes on a user's env, so a few of them first size the validation."""
    validation = evaluator.validate_candidate(candidate)
    if not evaluator.budget.episode_length:
        evaluator.budget = replace(evaluator.budget, episode_length=validation.lengths.mean())
        if evaluator.budget.validation_count > len(validation.lengths):
            validation = evaluator.validate_candidate(candidate)
    return evaluator.plan_test_count({candidate.mode: validation}, candidate.mode)


def _create_score(
    episodes: Episodes,
    limits: Mapping[str, CostLimit],
    max_episode_cost: float | None,
    mode: ActionMode | None,
    entries: Mapping[str, Any],
) -> Score:
    columns = {
        "return": episodes.returns,
        **{f"cost{get_suffix(name)}": costs for name, costs in episodes.costs.items()},
        "length": episodes.lengths.astype(np.int64),
        **{f"info_{key}": sums for key, sums in episodes.info_sums.items()},
    }
    return Score(summarize_episodes(episodes, limits, max_episode_cost, mode) | dict(entries), columns)
