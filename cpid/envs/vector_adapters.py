"""Adapts a user's own vector env, in any autoreset mode, to the interface of `BatchedEnv`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
    VectorWrapper,
)
from gymnasium.vector.utils import iterate

from cpid.core.errors import UserError
from cpid.core.rng import seed_globals
from cpid.envs.action_masks import ACTION_MASK_KEY
from cpid.envs.batched import BatchedEnv
from cpid.envs.custom import CostEnvWrapper, CustomEnvSpec, ResetSeeder, to_float_array
from cpid.envs.custom_vector import CustomVectorEnv
from cpid.envs.replicated import InProcessEnv, SubprocessEnv
from cpid.envs.spaces import SpaceFlattener
from cpid.envs.wrapper_stack import inspect_wrappers

# Gymnasium used the second key before 1.0.
_FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation")


def make_custom_vector_env(
    env_spec: CustomEnvSpec, num_envs: int, subprocesses: bool, entropy: Sequence[int]
) -> CustomVectorEnv:
    """Return `num_envs` instances, or the vector env that `env_spec` makes, whatever its size."""
    env = env_spec.make_env([*entropy, 0])
    try:
        if not isinstance(env, VectorEnv):
            env_class = SubprocessEnv if subprocesses else InProcessEnv
            return env_class(CostEnvWrapper(env, env_spec, [*entropy, 0]), num_envs, entropy)
        if subprocesses or env_spec.time_limit:
            raise UserError("env.subprocesses and env.max_episode_steps do not apply to a vector env; drop them")
        return VectorEnvAdapter(env, env_spec)
    except UserError:
        env.close()
        raise


class VectorEnvAdapter(CustomVectorEnv):
    """Follows the autoreset mode of `envs`. An undeclared one is inferred at the first episode boundary."""

    def __init__(self, envs: VectorEnv, env_spec: CustomEnvSpec) -> None:
        self.envs, self.is_mode_declared = envs, "autoreset_mode" in envs.metadata
        self.mode = AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        base: Any = envs.unwrapped
        spec = base.spec
        if isinstance(base, SyncVectorEnv | AsyncVectorEnv):
            spec = base.get_attr("spec")[0]
            _patch_info_dtypes(base, env_spec)
        time_limit = base.time_limit if isinstance(base, BatchedEnv) else spec and spec.max_episode_steps
        flattener = SpaceFlattener(envs.single_observation_space, envs.single_action_space, env_spec.name)
        super().__init__(flattener, inspect_wrappers(envs, env_spec.name), env_spec, envs.num_envs, time_limit or 0)
        self.supports_forced_reset = self.mode == AutoresetMode.DISABLED or _supports_reset_mask(envs)
        self.episode_step_counts = np.zeros(self.num_envs, int)
        self.awaits_autoreset, self.all_envs = np.zeros(self.num_envs, bool), np.ones(self.num_envs, bool)
        self.initial_observations = self.observations.copy()
        self.initial_action_masks: Any = None
        self.seeder = ResetSeeder(0)

    def _flatten_observations(self, observations: Any) -> np.ndarray:
        if isinstance(self.flattener.observation_space, spaces.Box):
            return to_float_array(observations).reshape(self.num_envs, -1)
        rows = iterate(self.envs.observation_space, observations)
        return np.array([self.flattener.flatten_observation(row) for row in rows])

    def _reset_envs(self, env_indices: np.ndarray) -> None:
        mask = self._get_mask(env_indices)
        self.episode_step_counts[mask] = 0
        self.episode_indices += mask
        if (seed := self.pending_seeds[0]) is not None:
            seed_globals(seed)
            takes_list = isinstance(self.envs.unwrapped, SyncVectorEnv | AsyncVectorEnv | BatchedEnv)
            seeds: Any = self.pending_seeds if takes_list else seed
            self._store_reset(self.envs.reset(seed=seeds), self.all_envs)
            self.pending_seeds, self.awaits_autoreset[:], self.seeder = [None] * self.num_envs, False, ResetSeeder(seed)
        else:
            was_reset = mask & (self.terminated | self.truncated) & (self.mode == AutoresetMode.SAME_STEP)
            self.observations[was_reset] = self.initial_observations[was_reset]
            if self.action_masks is not None and was_reset.any():
                self.action_masks[was_reset] = self.initial_action_masks[was_reset]
            if not self.supports_forced_reset:
                self.awaits_autoreset |= mask & ~was_reset
            elif (mask & ~was_reset).any():
                self._reset_sub_envs(mask & ~was_reset)
        self._skip_episodes(mask)

    def restart_episodes(self) -> None:
        """Start the next episode in every sub-env at once, even where an autoreset would take a step."""
        self._reset_sub_envs(self.all_envs)
        self.episode_step_counts[:] = 0
        self.awaits_autoreset[:] = self.terminated[:] = self.truncated[:] = False

    def _skip_episodes(self, mask: np.ndarray) -> None:
        """Without reset masks, the sub-envs can skip only together, when they are all at an episode's start."""
        while (behind := mask & (self.episode_indices < self.min_episode_indices)).any():
            if not (self.supports_forced_reset or behind.all()):
                return
            self._reset_sub_envs(behind)
            self.episode_indices += behind & ~self.awaits_autoreset
            self.awaits_autoreset[behind] = False

    def _reset_sub_envs(self, mask: np.ndarray) -> None:
        def reset(seed: int | None) -> Any:
            return self.envs.reset(seed=seed, options={"reset_mask": mask} if self.supports_forced_reset else None)

        self._store_reset(self.seeder.reset_env(reset), mask)

    def _store_reset(self, result: tuple[Any, Any], mask: np.ndarray) -> None:
        self.observations[mask] = self._flatten_observations(result[0])[mask]
        self._store_action_masks(result[1] if isinstance(result[1], Mapping) else {}, mask)

    def _step_envs(self, env_indices: np.ndarray, actions: np.ndarray) -> None:
        transition = self.envs.step(self.flattener.unflatten_actions(actions))
        observations, rewards, terminated, truncated, info = self.env_spec.unpack_step(transition)
        self.observations[:] = self._flatten_observations(observations)
        self.rewards[:], self.costs[:] = self.env_spec.read_rewards(rewards, self.num_envs), 0.0
        self.terminated[:], self.truncated[:] = to_float_array(terminated), to_float_array(truncated)
        self.is_autoreset_step, self.awaits_autoreset = self.awaits_autoreset, np.zeros(self.num_envs, bool)
        self.episode_step_counts += ~self.is_autoreset_step
        if not self.time_limit:
            self.env_spec.validate_unlimited_episode(self.episode_step_counts.max())
        done = self.terminated | self.truncated
        if not self.is_mode_declared:
            self._infer_autoreset_mode(done, info)
        self.rewards[self.is_autoreset_step] = 0.0
        if self.mode == AutoresetMode.SAME_STEP and done.any():
            self._read_same_step_reset(info, done, has_separate_cost=len(transition) == 6)
            return
        is_transition = ~self.is_autoreset_step
        self._store_action_masks(info, self.all_envs, is_final=done)
        self._read_costs(info, is_transition)
        self._read_info_values(info, is_transition)

    def _read_same_step_reset(self, info: Mapping[str, Any], done: np.ndarray, has_separate_cost: bool) -> None:
        """For the sub-envs in `done`, the observations and the top level of `info` describe the next episode."""
        self._restore_final_observations(done, info)
        final_info = self._batch_final_info(info.get("final_info", {}))
        self._store_action_masks(info, self.all_envs)
        self.initial_action_masks = None if self.action_masks is None else self.action_masks.copy()
        self._store_action_masks(final_info, done, is_final=True)
        # Without final_info, and for the cost among six values, the top level has the terminal step's values.
        terminal_info = final_info if "final_info" in info else info
        self._read_costs(info if has_separate_cost else terminal_info, done)
        self._read_costs(info, ~done)
        self._read_info_values(terminal_info, done)
        self._read_info_values(info, ~done)

    def _infer_autoreset_mode(self, done: np.ndarray, info: Mapping[str, Any]) -> None:
        if done.any() and info.keys() & {*_FINAL_OBSERVATION_KEYS, "final_info"}:
            self.mode, self.is_mode_declared = AutoresetMode.SAME_STEP, True
        elif self.is_autoreset_step.any():
            # A step that only resets has no reward and no cost, and may omit the cost.
            signals = [self.rewards, done]
            with suppress(UserError):
                signals += self.env_spec.read_costs(info, self.num_envs) or []
            if np.array(signals)[:, self.is_autoreset_step].any():
                raise UserError(
                    f"{self.env_spec.name} gave a reward or cost on the step after an episode ended, so it does not "
                    'follow Gymnasium\'s default autoreset mode. Declare its mode in metadata["autoreset_mode"]'
                )

    def _restore_final_observations(self, done: np.ndarray, info: Mapping[str, Any]) -> None:
        self.initial_observations[:] = self.observations
        if (final := next((info[key] for key in _FINAL_OBSERVATION_KEYS if key in info), None)) is not None:
            self.observations[done] = [self.flattener.flatten_observation(final[index]) for index in done.nonzero()[0]]
        elif (done & ~self.terminated).any():  # A terminal state's value is 0, whatever its observation.
            raise UserError(
                f'{self.env_spec.name} resets in the step that truncates an episode, but gave no info["final_obs"]. '
                "Report each sub-env's last observation there, since its value is bootstrapped"
            )

    def _batch_final_info(self, final_info: Any) -> Mapping[str, Any]:
        """Before Gymnasium 1.0, final_info was an array with a dict or None for each sub-env."""
        if isinstance(final_info, Mapping):
            return final_info
        keys = {key for info in final_info for key in info or () if str(key).startswith(self.env_spec.cost_key)}
        costs = {key: [(info or {}).get(key, 0.0) for info in final_info] for key in keys}
        other_keys = ACTION_MASK_KEY, *self.info_keys
        return {key: [(info or {}).get(key) for info in final_info] for key in other_keys} | costs

    def _read_costs(self, info: Mapping[str, Any], mask: np.ndarray) -> None:
        if mask.any() and (costs := self.env_spec.read_costs(info, self.num_envs)) is not None:
            self.costs[mask, self.cost_columns], self.has_reported_cost = np.array(costs).T[mask], True

    def _read_info_values(self, info: Mapping[str, Any], mask: np.ndarray) -> None:
        if self.info_keys and mask.any():
            self.costs[np.ix_(mask, self.info_columns)] = np.transpose(self.env_spec.read_info_values(info, mask))

    def close_extras(self, **kwargs: Any) -> None:
        self.envs.close()


def _patch_info_dtypes(envs: SyncVectorEnv | AsyncVectorEnv, env_spec: CustomEnvSpec) -> None:
    """Gymnasium batches each info key in the first sub-env's dtype, so beside a cost of 0, one of 0.5 would become 0.

    No public hook precedes that cast in an AsyncVectorEnv. This is the only use of a private Gymnasium method.
    """

    def to_float(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: to_float(entry) for key, entry in value.items()}
        return value + 0.0 if isinstance(value, int | np.integer | np.bool_) else value

    def add_info(batched_info: dict[str, Any], info: dict[str, Any], env_index: int) -> dict[str, Any]:
        keys = [key for key in info if str(key).startswith(env_spec.cost_key) or key in env_spec.info_keys]
        return original_add_info(batched_info, info | {key: to_float(info[key]) for key in keys}, env_index)

    original_add_info = envs._add_info
    envs._add_info = add_info  # type: ignore[method-assign, assignment]


def _supports_reset_mask(envs: VectorEnv) -> bool:
    """Other vector envs may ignore a mask, and a wrapper that overrides `reset` may clear every sub-env's state."""
    while isinstance(envs, VectorWrapper):
        if type(envs).reset not in (VectorWrapper.reset, VectorObservationWrapper.reset):
            return False
        envs = envs.env
    # Without shared memory, Gymnasium's workers reset a second time after a masked reset.
    return isinstance(envs, SyncVectorEnv | BatchedEnv) or (isinstance(envs, AsyncVectorEnv) and envs.shared_memory)
