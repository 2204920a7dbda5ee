"""Gymnasium's vector and single-env interfaces for any engine that can step and reset a subset of its envs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from cpid.core.errors import UserError

type Transition = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


class BatchedEnv(VectorEnv):
    """Base class of vector envs. An engine's `_seed_env`, `_reset_envs` and `_step_envs` write into its arrays.

    `observations`, `rewards`, `costs`, `terminated` and `truncated` have a row for each env. `costs` has one column for
    the total, one for each of `cost_names`, and then any that a subclass adds for `info_keys`. `time_limit` is in
    steps, or 0 if unknown. While `needs_observations` is false, an engine may skip the observations of episodes that
    do not end.
    """

    _spec: EnvSpec | None = None
    action_masks: np.ndarray | None = None
    """The actions that are allowed at `observations`, as (env, action), if the env restricts them."""
    info_keys: Sequence[str] = ()
    """If there are any, the info of `step` and `hold` has their values as `info_values`, shaped (env, key)."""
    info_columns: Sequence[int] = ()
    """The column of `costs` for each of `info_keys`."""

    def __init__(
        self,
        num_envs: int,
        observation_space: gymnasium.spaces.Box,
        action_space: gymnasium.Space,
        cost_names: Sequence[str],
        time_limit: int,
        autoreset_mode: AutoresetMode | str,
    ) -> None:
        mode = AutoresetMode(autoreset_mode)
        if mode == AutoresetMode.SAME_STEP:
            raise UserError("autoreset_mode must be NextStep or Disabled")
        self.metadata = {"autoreset_mode": mode, "render_modes": []}
        self.num_envs = num_envs
        self.time_limit = time_limit
        self.single_observation_space = observation_space
        self.single_action_space = action_space
        self.observation_space = batch_space(observation_space, num_envs)
        self.action_space = batch_space(action_space, num_envs)
        self.cost_keys = ["cost", *(f"cost_{name}" for name in cost_names)]
        self._mask_keys = [f"_{key}" for key in self.cost_keys]
        self.observations = np.zeros((num_envs, *observation_space.shape))
        self.rewards = np.zeros(num_envs)
        self.costs = np.zeros((num_envs, len(self.cost_keys)))
        self.terminated = np.zeros(num_envs, dtype=bool)
        self.truncated = np.zeros(num_envs, dtype=bool)
        self.divergence_count = 0
        self._is_seeded, self.needs_observations = False, True

    def select_info_keys(self, keys: Sequence[str]) -> None:
        """Report the values of `keys`, which are among `cost_keys`, as `info_values`."""
        self.info_keys, self.info_columns = keys, [self.cost_keys.index(key) for key in keys]

    def _seed_env(self, env_index: int, seed: int) -> None:
        raise NotImplementedError

    def _reset_envs(self, env_indices: np.ndarray) -> None:
        """Start a new episode in the envs in `env_indices`."""
        raise NotImplementedError

    def _step_envs(self, env_indices: np.ndarray, actions: np.ndarray) -> None:
        """Step the envs in `env_indices`. `actions` has a row for every env."""
        raise NotImplementedError

    @property
    def spec(self) -> EnvSpec | None:
        """The specification from which `gymnasium.make_vec` rebuilds this env, and `gymnasium.make` one copy of it."""
        return self._spec

    @spec.setter
    def spec(self, spec: EnvSpec | None) -> None:
        # gymnasium.make_vec stores the time limit in `kwargs` and leaves the registered one in `max_episode_steps`,
        # which is the one that gymnasium.make applies.
        if spec is not None:
            kwargs = {key: value for key, value in spec.kwargs.items() if key != "max_episode_steps"}
            spec = replace(spec, max_episode_steps=self.time_limit or None, kwargs=kwargs)
        self._spec = spec

    @property
    def step_outputs(self) -> tuple[np.ndarray, ...]:
        """The output arrays of a step, in the order that the kernels take them."""
        return self.observations, self.rewards, self.costs, self.terminated, self.truncated

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start new episodes, and return the observations, shaped (num_envs, observation_size), and an empty info.

        An integer `seed` gives env i the seed `seed + i`. A sequence has a seed for each env, where None continues
        that env's random stream. `np_random_seed` becomes the seed of env 0.
        `options={"reset_mask": mask}` resets only the envs where the boolean array `mask` is true.
        """
        mask = options["reset_mask"] if options and "reset_mask" in options else np.ones(self.num_envs, dtype=bool)
        is_mask = isinstance(mask, np.ndarray) and mask.dtype == bool and mask.shape == (self.num_envs,)
        if not (is_mask and len(env_indices := mask.nonzero()[0])):
            raise UserError(f"reset_mask must be a NumPy array of {self.num_envs} booleans, with at least one True")
        if not (self._is_seeded or mask.all()):
            raise gymnasium.error.ResetNeeded("the first reset must include every env")
        if seed is not None or not self._is_seeded:
            self._apply_seeds(env_indices, self._expand_seed(seed))
        self._is_seeded = True
        self._begin_episodes(env_indices)
        return self.observations.copy(), {}

    def _expand_seed(self, seed: Any) -> list[int | None]:
        """Return the `seed` argument of `reset` as one validated entry for each env."""
        if isinstance(seed, int | np.integer):
            seed = range(int(seed), int(seed) + self.num_envs)
        seeds = [None] * self.num_envs if seed is None else list(seed) if np.iterable(seed) else []
        is_valid = all(entry is None or (isinstance(entry, int | np.integer) and entry >= 0) for entry in seeds)
        if len(seeds) != self.num_envs or not is_valid:
            raise UserError(f"seed must be a non-negative integer, or a list of {self.num_envs} such integers or None")
        return [None if entry is None else int(entry) for entry in seeds]

    def _apply_seeds(self, env_indices: np.ndarray, seeds: list[int | None]) -> None:
        first_seed = seeds[0]
        if not self._is_seeded and None in seeds:
            random_seeds = self.np_random.integers(2**32, size=self.num_envs).tolist()
            seeds = [
                random_seed if seed is None else seed for seed, random_seed in zip(seeds, random_seeds, strict=True)
            ]
        super().reset(seed=first_seed)
        for env_index in env_indices.tolist():
            if (seed := seeds[env_index]) is not None:
                self._seed_env(env_index, seed % 2**32)

    def _begin_episodes(self, env_indices: np.ndarray) -> None:
        self._reset_envs(env_indices)
        self.rewards[env_indices] = self.costs[env_indices] = 0.0
        self.terminated[env_indices] = self.truncated[env_indices] = False

    def step(self, actions: Any) -> Transition:
        """Apply `actions`, shaped as `action_space`, and return (observations, rewards, terminated, truncated, info).

        `info` has an array shaped (num_envs,) for each of `cost_keys`.
        """
        self.needs_observations = True
        return self._run_step(actions, self._step_envs)

    def hold(self, actions: Any, steps: int) -> Transition:
        """Repeat `actions` for `steps` steps, or fewer in an env whose episode ends, and return as `step` does.

        Rewards and costs are summed, the observation is the last one, and `info["steps"]` is each env's step count.
        """
        if not isinstance(steps, int | np.integer) or steps < 1:
            raise UserError(f"steps must be a positive integer, got {steps!r}")
        step_counts = np.zeros(self.num_envs, np.int64)
        transition = self._run_step(actions, partial(self._repeat_actions, steps, step_counts))
        info = transition[-1]
        info |= {"steps": step_counts, "_steps": info["_cost"]}
        return transition

    def _repeat_actions(
        self, steps: int, step_counts: np.ndarray, env_indices: np.ndarray, actions: np.ndarray
    ) -> None:
        rewards, costs, step_counts[env_indices] = np.zeros(self.rewards.shape), np.zeros(self.costs.shape), steps
        for step in range(1, steps + 1):
            self.rewards.fill(0.0)
            self.costs.fill(0.0)
            self.needs_observations = bool(step == steps)
            self._step_envs(env_indices, actions)
            rewards += self.rewards
            costs += self.costs
            if step < steps and np.count_nonzero(is_done := (self.terminated | self.truncated)[env_indices]):
                step_counts[env_indices[is_done]], env_indices = step, env_indices[~is_done]
        self.rewards[:], self.costs[:] = rewards, costs

    def _run_step(self, actions: Any, advance: Callable[[np.ndarray, np.ndarray], None]) -> Transition:
        actions = np.ascontiguousarray(actions, dtype=np.float64)
        if actions.shape != self.action_space.shape:
            raise UserError(f"actions must have shape {self.action_space.shape}, got {actions.shape}")
        if np.count_nonzero(np.isfinite(actions)) < actions.size:  # Faster than `all`.
            raise UserError("actions must be finite")
        is_done = self.terminated | self.truncated
        done_count = np.count_nonzero(is_done)
        if not self._is_seeded or (done_count and self.metadata["autoreset_mode"] == AutoresetMode.DISABLED):
            raise gymnasium.error.ResetNeeded("call reset before the first step and after an episode ends")
        is_running = ~is_done
        advance(is_running.nonzero()[0], actions)
        if done_count:
            self._begin_episodes(is_done.nonzero()[0])
        info: dict[str, Any] = {key: self.costs[:, column].copy() for column, key in enumerate(self.cost_keys)}
        info |= dict.fromkeys(self._mask_keys, is_running)
        if self.info_keys:
            info["info_values"] = self.costs[:, self.info_columns]
        return (
            self.observations.copy(),
            self.rewards.copy(),
            self.terminated.copy(),
            self.truncated.copy(),
            info,
        )

    def state_dict(self) -> dict[str, Any] | None:
        """Return the state that determines future steps, or None if the engine cannot save it."""
        return None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        raise NotImplementedError


class SingleEnv(gymnasium.Env):
    """A `BatchedEnv` with `num_envs=1`, as a `gymnasium.Env`."""

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"]}  # noqa: RUF012 - Gymnasium reads it from the class

    def __init__(self, vector_env: BatchedEnv) -> None:
        self.vector_env, self.render_mode = vector_env, vector_env.render_mode
        self.metadata = {key: value for key, value in vector_env.metadata.items() if key.startswith("render")}
        self.observation_space = vector_env.single_observation_space
        self.action_space = vector_env.single_action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self.vector_env.reset(seed=seed)[0][0], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observations, rewards, terminated, truncated, info = self.vector_env.step(np.asarray(action)[None])
        costs = {key: float(info[key][0]) for key in self.vector_env.cost_keys}
        return observations[0], float(rewards[0]), bool(terminated[0]), bool(truncated[0]), costs

    def render(self) -> Any:
        return self.vector_env.render()[0] if self.render_mode else None  # type: ignore[index]

    def close(self) -> None:
        self.vector_env.close()
