"""Replicates a user's env as a vector env, in this process or in subprocesses."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast

import numpy as np
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
)

from cpid.core.errors import RunFailure, UserError
from cpid.core.resources import require_memory
from cpid.envs.action_masks import ACTION_MASK_KEY
from cpid.envs.custom import CostEnvWrapper
from cpid.envs.custom_vector import CustomVectorEnv

_BYTES_PER_PROCESS, _BYTES_PER_INSTANCE = 1e8, 1e4
_CLOSE_TIMEOUT_SECONDS = 60


class ReplicatedEnv(CustomVectorEnv):
    """`num_envs` instances like `first_env`. A subclass creates them, as `envs`, and steps and resets them."""

    envs: SyncVectorEnv | AsyncVectorEnv

    def __init__(self, first_env: CostEnvWrapper, num_envs: int, entropy: Sequence[int], bytes_per_env: float) -> None:
        require_memory(num_envs * bytes_per_env, f"num_envs={num_envs}")
        env_spec, action_space = first_env.env_spec, first_env.effective_action_space
        super().__init__(first_env.flattener, action_space, env_spec, num_envs, first_env.time_limit)
        self.env_fns: list[Any] = [partial(env_spec.make_wrapped_env, [*entropy, index]) for index in range(num_envs)]

    def rewind_episodes(self) -> None:
        if self.episode_indices.max() >= 0:
            with _translate_subprocess_errors():
                self.envs.call("recreate_env")
        super().rewind_episodes()

    def _reset_envs(self, env_indices: np.ndarray) -> None:
        indices = self.episode_indices[env_indices] + 1
        skip_counts = np.maximum(self.min_episode_indices[env_indices] - indices, 0)
        self._reset_instances(env_indices, skip_counts)
        self.episode_indices[env_indices] = indices + skip_counts
        self.pending_seeds = [None] * self.num_envs

    def _reset_instances(self, env_indices: np.ndarray, skip_counts: np.ndarray) -> None:
        """Reset each of `env_indices`, after skipping its number of episodes in `skip_counts`."""
        raise NotImplementedError


class InProcessEnv(ReplicatedEnv):
    """Calls the instances directly, because the batching in `SyncVectorEnv` takes longer than a cheap env's step."""

    def __init__(self, first_env: CostEnvWrapper, num_envs: int, entropy: Sequence[int]) -> None:
        super().__init__(first_env, num_envs, entropy, _BYTES_PER_INSTANCE)
        self.envs = SyncVectorEnv([lambda: first_env, *self.env_fns[1:]], autoreset_mode=AutoresetMode.DISABLED)
        self.instances = cast(list[CostEnvWrapper], self.envs.envs)
        if len({id(env.unwrapped) for env in self.instances}) < num_envs:
            raise UserError(f"{self.env_spec.name} gave the same env twice; it must make a new one each time")
        self.zero_costs = [0.0] * len(self.env_spec.cost_names)

    def _reset_instances(self, env_indices: np.ndarray, skip_counts: np.ndarray) -> None:
        observations = []
        for env_index, skip_count in zip(env_indices.tolist(), skip_counts.tolist(), strict=True):
            (env := self.instances[env_index]).episodes_to_skip = skip_count
            observations.append(env.reset(seed=self.pending_seeds[env_index])[0])
        self.observations[env_indices] = self._stack_observations(observations)
        if self.mask_reader.has_masks is None:  # Each instance validates its later masks against its first.
            info = {ACTION_MASK_KEY: [env.action_mask for env in self.instances]}
            self._store_action_masks(info, self._get_mask(env_indices))
        elif self.action_masks is not None:
            self.action_masks[env_indices] = [self.instances[index].action_mask for index in env_indices]

    def _step_envs(self, env_indices: np.ndarray, actions: np.ndarray) -> None:
        pairs = zip(self.instances, self.flattener.list_actions(actions), strict=True)
        transitions = [env.apply_action(action) for env, action in pairs]
        observations, self.rewards[:], self.terminated[:], self.truncated[:], costs = zip(*transitions, strict=True)
        self.observations[:] = self._stack_observations(observations)
        self.has_reported_cost |= (missing_count := costs.count(None)) < self.num_envs
        self.costs[:, self.cost_columns] = [cost or self.zero_costs for cost in costs] if missing_count else costs
        if self.action_masks is not None:
            self.action_masks[:] = [env.action_mask for env in self.instances]
        if self.info_keys:
            self.costs[:, self.info_columns] = [env.info_values for env in self.instances]

    def _stack_observations(self, observations: Sequence[np.ndarray]) -> np.ndarray:
        if sizes := set(map(len, observations)) - {self.observations.shape[1]}:
            raise UserError(
                f"{self.env_spec.name} returned an observation of size {sizes.pop()}, but its observation_space "
                f"has size {self.observations.shape[1]}"
            )
        return np.array(observations)

    def close_extras(self, **kwargs: Any) -> None:
        self.envs.close()


class SubprocessEnv(ReplicatedEnv):
    """Runs each instance in a subprocess."""

    envs: AsyncVectorEnv

    def __init__(self, first_env: CostEnvWrapper, num_envs: int, entropy: Sequence[int]) -> None:
        super().__init__(first_env, num_envs, entropy, _BYTES_PER_PROCESS)
        first_env.close()
        with _translate_subprocess_errors():
            self.envs = AsyncVectorEnv(self.env_fns, context="spawn", autoreset_mode=AutoresetMode.DISABLED)

    def _reset_instances(self, env_indices: np.ndarray, skip_counts: np.ndarray) -> None:
        with _translate_subprocess_errors():
            if skip_counts.any():
                all_skip_counts = np.zeros(self.num_envs, int)
                all_skip_counts[env_indices] = skip_counts
                self.envs.set_attr("episodes_to_skip", all_skip_counts.tolist())
            mask = self._get_mask(env_indices)
            observations, info = self.envs.reset(seed=self.pending_seeds, options={"reset_mask": mask})
        self.observations[env_indices] = observations[env_indices]
        self._store_action_masks(info, mask)

    def _step_envs(self, env_indices: np.ndarray, actions: np.ndarray) -> None:
        with _translate_subprocess_errors():
            self.observations[:], self.rewards[:], self.terminated[:], self.truncated[:], info = self.envs.step(actions)
        self.costs[:, self.cost_columns] = info.get("costs", 0.0)
        self.has_reported_cost |= "costs" in info
        if self.action_masks is not None:
            self.action_masks[:] = info[ACTION_MASK_KEY]
        if self.info_keys:
            self.costs[:, self.info_columns] = info["info_values"]

    def close_extras(self, **kwargs: Any) -> None:
        # Gymnasium's graceful close aborts at the first dead worker, and has no timeout for a blocked one.
        for pipe in filter(None, self.envs.parent_pipes):
            with suppress(OSError):
                pipe.send(("close", None))
        for process in self.envs.processes:
            process.join(_CLOSE_TIMEOUT_SECONDS)
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            self.envs.close(terminate=True)
        self.envs.closed = True


@contextmanager
def _translate_subprocess_errors() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError) as error:
        raise RunFailure("a subprocess of the env died; env.subprocesses=false may show why") from error
