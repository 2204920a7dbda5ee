"""What training and evaluation see of a user's env, whether cpid replicates it or it is a vector env already."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import (
    AutoresetMode,
)

from cpid.envs.action_masks import ACTION_MASK_KEY, ActionMaskReader
from cpid.envs.batched import BatchedEnv
from cpid.envs.custom import CustomEnvSpec, get_presence_mask
from cpid.envs.spaces import SpaceFlattener


class CustomVectorEnv(BatchedEnv):
    """The caller resets finished episodes, so every sub-env takes every step.

    A user's env may iterate over data, one scenario for each reset. `episode_indices` counts those resets, and
    setting `min_episode_indices` makes the next reset of each sub-env skip ahead.
    """

    def __init__(
        self,
        flattener: SpaceFlattener,
        effective_action_space: Space,
        env_spec: CustomEnvSpec,
        num_envs: int,
        time_limit: int,
    ) -> None:
        self.flattener, self.effective_action_space, self.env_spec = flattener, effective_action_space, env_spec
        names = [name for name in env_spec.cost_names if name]
        flat_spaces = flattener.flat_observation_space, flattener.flat_action_space
        super().__init__(num_envs, *flat_spaces, names, time_limit, AutoresetMode.DISABLED)
        self.cost_columns = slice(1, 1 + len(names)) if names else slice(1)
        self.costs = np.zeros((num_envs, len(self.cost_keys) + len(env_spec.info_keys)))
        self.info_keys, self.info_columns = env_spec.info_keys, list(range(len(self.cost_keys), self.costs.shape[1]))
        self.mask_reader = ActionMaskReader(flattener.mask_format)
        self.pending_seeds: list[Any] = [None] * num_envs
        self.has_reported_cost = False
        self.supports_forced_reset = True
        self.is_autoreset_step = np.zeros(num_envs, bool)
        """Marks the sub-envs whose last step only began an episode, under next-step autoreset."""
        self.episode_indices, self.min_episode_indices = np.full(num_envs, -1), np.zeros(num_envs, int)

    def rewind_episodes(self) -> None:
        """Make the next full reset start episode 0."""
        self.episode_indices[:] = -1

    def _seed_env(self, env_index: int, seed: int) -> None:
        self.pending_seeds[env_index] = seed

    def _store_action_masks(self, info: Mapping[str, Any], envs: np.ndarray, is_final: Any = False) -> None:
        """Set the `action_masks` of the sub-envs that the booleans `envs` select, from a vector env's `info`."""
        if (self.mask_reader.has_masks is False and ACTION_MASK_KEY not in info) or not envs.any():
            return
        is_present = get_presence_mask(info, ACTION_MASK_KEY, self.num_envs)
        masks = self.mask_reader.read_batched_masks(info.get(ACTION_MASK_KEY), is_present, envs, is_final)
        if masks is not None:
            if self.action_masks is None:
                self.action_masks = np.ones((self.num_envs, masks.shape[1]), bool)
            self.action_masks[envs] = masks

    def _get_mask(self, env_indices: np.ndarray) -> np.ndarray:
        mask = np.zeros(self.num_envs, bool)
        mask[env_indices] = True
        return mask
