"""Runs an agent on whole episodes."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cpid.core.rng import GlobalGenerators
from cpid.envs.batched import BatchedEnv
from cpid.envs.custom_vector import CustomVectorEnv
from cpid.envs.replicated import ReplicatedEnv
from cpid.envs.sequential import SequentialEnv
from cpid.envs.vector_adapters import VectorEnvAdapter
from cpid.safe_rl.agent import Agent, require_finite, use_one_torch_thread
from cpid.safe_rl.columns import get_suffix
from cpid.safe_rl.config import ActionMode
from cpid.safe_rl.dataset import DatasetWriter, step_and_record
from cpid.safe_rl.env_factory import BuiltinEnvFactory, EnvFactory, reset_with_new_seeds

_MAX_FAST_ENVS = 1000
"""Enough for the Point robot's steps to be split between threads."""
_SECONDS_BETWEEN_REPORTS = 0.2

type ProgressCallback = Callable[[str, int, float], None]
"""Takes the description of a batch of episodes, their number, and how many of them are complete."""


class Stage(NamedTuple):
    """A set of episodes, whose generators are seeded with [seed, stream]. Training has the streams 0 and 2."""

    verb: str
    env_stream: int
    global_stream: int


VALIDATION, TEST = Stage("validating", 4, 5), Stage("testing", 1, 3)


class Candidate(NamedTuple):
    """A policy that a run may deliver."""

    agent: Agent
    mode: ActionMode


class Episodes(NamedTuple):
    """Each array has an entry for each episode."""

    returns: np.ndarray
    costs: dict[str, np.ndarray]
    """By the cost's name. It is empty if the env reported no cost."""
    lengths: np.ndarray
    step_count: int
    """It includes the steps that envs took while others completed their episodes."""
    info_sums: Mapping[str, np.ndarray] = frozendict()
    """By the key in `env.info_keys`."""


class EpisodeTimeoutError(Exception):
    """An episode had not ended after `max_length` steps, at which point the envs had taken `step_count` in all."""

    def __init__(self, step_count: int) -> None:
        self.step_count = step_count


def run_episodes(
    candidate: Candidate,
    env: BatchedEnv,
    cost_names: Sequence[str],
    episode_count: int,
    rng: np.random.Generator,
    training_episodes_per_env: int = 0,
    max_length: float = math.inf,
    report_progress: Callable[[float], None] | None = None,
    dataset: DatasetWriter | None = None,
) -> Episodes:
    """Run `episode_count` episodes, or raise `EpisodeTimeoutError` if one exceeds `max_length` steps.

    Equal states of `rng` give every candidate the same env seeds. On a user's env the episodes are spread over the
    resets that training made, `training_episodes_per_env`. `report_progress` gets the number of completed episodes.
    `dataset` gets the transitions of the returned episodes, in their order.
    """
    # Each env runs a fixed number of episodes: taking the first to finish would favor short ones.
    num_envs, round_count = env.num_envs, math.ceil(episode_count / env.num_envs)
    completed, start_steps = np.zeros((2, num_envs), int)
    # The rows are the return, each cost, each info value and the length. The extra round receives the surplus episodes.
    running = np.zeros((2 + len(cost_names) + len(env.info_keys), num_envs))
    totals = np.zeros((len(running), round_count + 1, num_envs))
    end_steps = np.zeros((round_count + 1, num_envs), int)
    cost_rows, info_rows = slice(1, 1 + len(cost_names)), slice(1 + len(cost_names), -1)
    running_returns, accumulated_costs = running[0], running[cost_rows].T
    running_costs = [(row, f"cost{get_suffix(name)}") for row, name in zip(running[cost_rows], cost_names, strict=True)]
    custom_env = env if isinstance(env, CustomVectorEnv) else None
    if custom_env:
        episode_indices = _sample_episode_indices(episode_count, num_envs, training_episodes_per_env, rng)
        custom_env.rewind_episodes()
        custom_env.min_episode_indices = episode_indices[0]
    observations = reset_with_new_seeds(env, rng)
    act, action_rng = candidate.agent.act, rng if candidate.mode is ActionMode.STOCHASTIC else None
    states = candidate.agent.create_states(num_envs)
    step, timeout_step, report_time = 0, max_length, time.monotonic() + _SECONDS_BETWEEN_REPORTS
    while True:
        agent_step = act(observations, action_rng, accumulated_costs, env.action_masks, states)
        require_finite(agent_step.actions, "the policy's actions")
        actions = agent_step.env_actions
        transition = step_and_record(dataset, env, cost_names, observations, actions) if dataset else env.step(actions)
        observations, rewards, terminated, truncated, info = transition
        step += 1
        if custom_env and np.count_nonzero(is_autoreset_step := custom_env.is_autoreset_step):
            states[is_autoreset_step], start_steps[is_autoreset_step] = 0.0, step
        running_returns += rewards
        for row, key in running_costs:
            row += info[key]
        if env.info_keys:
            running[info_rows] += info["info_values"].T
        if len(env_indices := (done := terminated | truncated).nonzero()[0]):
            running[-1] = step - start_steps
            totals[:, completed[env_indices], env_indices] = running[:, env_indices]
            end_steps[completed[env_indices], env_indices] = step
            running[:, env_indices], states[env_indices], start_steps[env_indices] = 0.0, 0.0, step
            completed = np.minimum(completed + done, round_count)
            if not len(pending_start_steps := start_steps[completed < round_count]):
                break  # An official reset takes seconds.
            timeout_step = pending_start_steps.min() + max_length
            if custom_env:
                custom_env.min_episode_indices = episode_indices[completed, np.arange(num_envs)]
            observations, _ = env.reset(options={"reset_mask": done})
        if step >= timeout_step:
            raise EpisodeTimeoutError(step * num_envs)
        if report_progress and time.monotonic() >= report_time:
            # A whole batch may be one round, so a running episode counts as its fraction of the time limit.
            fractions = (step - start_steps) / env.time_limit if env.time_limit else 0
            report_progress(np.minimum(completed + fractions, round_count).mean() / round_count * episode_count)
            report_time = time.monotonic() + _SECONDS_BETWEEN_REPORTS
    require_finite(totals, "the env's rewards or costs")
    if report_progress:
        report_progress(episode_count)
    rows = totals.reshape(len(totals), -1)[:, :episode_count]
    if dataset:
        dataset.finish_batch(np.arange(episode_count) % num_envs, end_steps.ravel()[:episode_count], rows[-1])
    has_cost = not custom_env or custom_env.has_reported_cost
    costs = dict(zip(cost_names, rows[cost_rows], strict=True)) if has_cost else {}
    return Episodes(rows[0], costs, rows[-1], step * num_envs, dict(zip(env.info_keys, rows[info_rows], strict=True)))


def _sample_episode_indices(episode_count: int, num_envs: int, training_count: int, rng: np.random.Generator) -> Any:
    """Return which reset of each env starts each episode, as (round + 1, env), stratified over `training_count`.

    An env that takes its next scenario at each reset would otherwise be evaluated on its first scenarios alone.
    """
    round_count = math.ceil(episode_count / num_envs)
    span = training_count and training_count * math.ceil(round_count / training_count)
    indices = np.zeros((round_count + 1) * num_envs, int)
    indices[:episode_count] = (np.arange(episode_count) + rng.random(episode_count)) * span / episode_count
    return indices.reshape(-1, num_envs)


@dataclass
class EpisodeRunner:
    """Runs validation and test episodes, and counts their steps.

    The fast engine gets as many envs as suit each batch, and any other env has `num_envs` sub-envs.
    """

    env_factory: EnvFactory
    cost_names: Sequence[str]
    num_envs: int
    training_episodes_per_env: int
    threads: int
    seed: int
    report_progress: ProgressCallback | None = None
    is_sequential: bool = False
    """Whether to run one episode at a time."""
    inspect_env: Callable[[BatchedEnv], None] | None = None
    """Called with each new env."""
    step_count: int = 0
    _env: BatchedEnv | None = None
    _env_stage: Stage | None = None

    @property
    def _sizes_env_to_batch(self) -> bool:
        factory = self.env_factory
        return isinstance(factory, BuiltinEnvFactory) and factory.engine == "fast" and not self.is_sequential

    @property
    def has_time_limit(self) -> bool:
        return isinstance(self.env_factory, BuiltinEnvFactory) or bool(self._get_env().time_limit)

    def round_down(self, episode_count: int) -> int:
        """Return the largest count up to `episode_count` that fills whole rounds of the envs, or one round if none."""
        if self._sizes_env_to_batch:
            return episode_count - episode_count % math.ceil(episode_count / _MAX_FAST_ENVS)
        num_envs = self._get_env().num_envs  # A user's vector env has its own size.
        return max(episode_count - episode_count % num_envs, num_envs)

    def run_batch(
        self,
        candidate: Candidate,
        episode_count: int,
        stage: Stage,
        max_length: float,
        dataset: DatasetWriter | None = None,
    ) -> Episodes:
        """Run episodes as `run_episodes` does. Every batch of one `stage` starts from the same seeds."""
        round_count = math.ceil(episode_count / _MAX_FAST_ENVS)
        num_envs = math.ceil(episode_count / round_count) if self._sizes_env_to_batch else None
        # A user's env may take its randomness from its constructor, and would then repeat validation's episodes.
        is_stale = isinstance(self._env, ReplicatedEnv) and stage is not self._env_stage
        if is_stale or (self._env and num_envs not in (None, self._env.num_envs)):
            self.close()
        env, rng = self._get_env(num_envs, stage), np.random.default_rng([self.seed, stage.env_stream])
        description = f"{stage.verb} {candidate.mode.label} actions"
        report = self.report_progress and partial(self.report_progress, description, episode_count)
        try:
            with GlobalGenerators([self.seed, stage.global_stream]), use_one_torch_thread():
                options = self.training_episodes_per_env, max_length, report, dataset
                episodes = run_episodes(candidate, env, self.cost_names, episode_count, rng, *options)
        except EpisodeTimeoutError as error:
            self.step_count += error.step_count
            raise
        self.step_count += episodes.step_count
        return episodes

    def _get_env(self, num_envs: int | None = None, stage: Stage = VALIDATION) -> BatchedEnv:
        if self._env is None:
            with GlobalGenerators([self.seed, stage.global_stream]):
                entropy, self._env_stage = [self.seed, stage.env_stream], stage
                self._env = self.env_factory.create_env(num_envs or self.num_envs, self.threads, entropy)
            if self.is_sequential and isinstance(self._env, VectorEnvAdapter):
                self._env = SequentialEnv(self._env)
            if self.inspect_env:
                self.inspect_env(self._env)
        return self._env

    def close(self) -> None:
        env, self._env = self._env, None
        if env:
            with GlobalGenerators(0):
                env.close()
