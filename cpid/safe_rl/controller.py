"""Lets any callable from an observation to an action take the place of an `Agent` in an evaluation."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from cpid.core.errors import UserError
from cpid.envs.action_masks import ACTION_MASK_KEY
from cpid.envs.batched import BatchedEnv
from cpid.envs.custom import to_float_array
from cpid.envs.custom_vector import CustomVectorEnv
from cpid.envs.spaces import SpaceFlattener
from cpid.safe_rl.agent import AgentStep
from cpid.safe_rl.columns import get_suffix


class ControllerAgent:
    """Acts in a single env, because `controller` may keep state where no copy would reach it, as in a closure."""

    def __init__(self, controller: Callable[..., Any], cost_names: Sequence[str]) -> None:
        self.controller, self.cost_names = controller, cost_names
        self.reset_controller = getattr(controller, "reset", None)
        self.needs_cost = getattr(controller, "needs_cost", False)
        self.takes_action_mask = False
        with suppress(ValueError):  # A built-in function may have no signature.
            self.takes_action_mask = ACTION_MASK_KEY in inspect.signature(controller).parameters

    def attach_env(self, env: BatchedEnv) -> None:
        """Take the spaces and the step costs from `env`, which has one sub-env."""
        self.env = env
        if isinstance(env, CustomVectorEnv):
            self.flattener, bounded_space = env.flattener, env.effective_action_space
        else:
            bounded_space = env.single_action_space
            self.flattener = SpaceFlattener(env.single_observation_space, bounded_space)
        self.bounds = (
            (bounded_space.low.ravel(), bounded_space.high.ravel()) if isinstance(bounded_space, Box) else None
        )
        self.cost_columns = {name: env.cost_keys.index(f"cost{get_suffix(name)}") for name in self.cost_names}

    def create_states(self, num_envs: int) -> np.ndarray:
        """The state is 0 at an episode's first step, and 1 afterwards."""
        assert num_envs == 1
        return np.zeros((1, 1))

    def act(
        self, observations: np.ndarray, rng: Any, accumulated_costs: Any, action_masks: Any, states: np.ndarray
    ) -> AgentStep:
        """Act as `Agent.act` does. Continuous actions are clipped to their bounds, like a policy's."""
        if not states[0, 0]:
            states[0, 0] = 1.0
            if self.reset_controller:
                self.reset_controller()
        options: dict[str, Any] = {}
        if self.takes_action_mask and action_masks is not None:
            options[ACTION_MASK_KEY] = action_masks[0].copy()
        if self.needs_cost:
            costs = {name: float(self.env.costs[0, column]) for name, column in self.cost_columns.items()}
            options["cost"] = costs.get("", costs)
        action = self.controller(self.flattener.unflatten_observation(observations[0]), **options)
        actions = self._flatten_action(action, action_masks)[None]
        return AgentStep(actions, actions, observations, actions)

    def _flatten_action(self, action: Any, action_masks: np.ndarray | None) -> np.ndarray:
        space: Any = self.flattener.action_space
        try:
            values = to_float_array(action).reshape(self.flattener.flat_action_space.shape or ())
        except TypeError, ValueError:
            values = np.array(np.nan)
        if np.count_nonzero(np.isfinite(values)) < values.size:
            raise UserError(f"the policy must return a finite action in {space}, got {action!r}")
        if self.bounds:
            return np.minimum(np.maximum(values, self.bounds[0]), self.bounds[1])
        indices, mask_format = values.ravel() - np.ravel(space.start), self.flattener.mask_format
        if ((indices % 1 != 0) | (indices < 0) | (indices >= mask_format.choice_sizes)).any():
            raise UserError(f"the policy must return an action in {space}, got {action!r}")
        indices = indices.astype(np.int64)
        if action_masks is not None and not action_masks[0, mask_format.choice_starts + indices].all():
            raise UserError(
                f'the policy returned {action!r}, which info["action_mask"] excludes. '
                "It gets the mask if it has a parameter named action_mask"
            )
        return indices.reshape(values.shape)
