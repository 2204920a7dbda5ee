"""A trained agent, rebuilt from a checkpoint or a snapshot alone."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from torch import nn

from cpid.core.errors import UserError
from cpid.core.rng import GlobalGenerators
from cpid.envs.custom_vector import CustomVectorEnv
from cpid.envs.spaces import SpaceFlattener, deserialize_space
from cpid.safe_rl import factories
from cpid.safe_rl.agent import Agent, load_action_scaling
from cpid.safe_rl.config import ActionMode
from cpid.safe_rl.env_factory import CustomEnvFactory, create_env_factory
from cpid.safe_rl.evaluation import TrainingStatistics
from cpid.safe_rl.limits import CostLimit
from cpid.safe_rl.normalizer import Normalizer
from cpid.safe_rl.off_policy.config import SacConfig
from cpid.safe_rl.off_policy.policies import create_sac_policy
from cpid.safe_rl.policy import Policy, create_policy
from cpid.safe_rl.sequences import UnpackedStep
from cpid.safe_rl.serialization import load_arrays
from cpid.safe_rl.settings import DeepRlSettings
from cpid.safe_rl.traced_network import TracedNetwork, find_unlisted_operation
from cpid.safe_rl.trust import require_trust


class SavedPolicy:
    """The agent in a trainer's `snapshot`, which may come from a stranger.

    Code that `settings` or `snapshot` name is executed only under `trust_code`. `may_make_env` permits only making
    the run's env, which gives the spaces that a snapshot does not describe.
    """

    def __init__(
        self, settings: DeepRlSettings, snapshot: dict[str, Any], trust_code: bool = False, may_make_env: bool = False
    ) -> None:
        self.settings, self.action_mode = settings, ActionMode(snapshot["action_mode"])
        limits = {name: CostLimit(**limit) for name, limit in snapshot["limits"]}
        self.training = TrainingStatistics(
            limits, snapshot["steps"], snapshot["episodes_per_env"], snapshot["episode_length"]
        )
        self._stored_spaces, self._may_make_env = snapshot["spaces"], trust_code or may_make_env
        normalizer = Normalizer(observation_size := len(snapshot["normalizer"]["mean"]))
        input_size = observation_size + len(limits) * settings.observes_accumulated_cost
        normalizer.load_state_dict(snapshot["normalizer"])
        stored_space = self._stored_spaces[1]
        self.action_space: Space = deserialize_space(stored_space) if stored_space else self.flattener.action_space
        flat_action_space = SpaceFlattener(Box(0, 1), self.action_space).flat_action_space

        graph, weights, state_size = snapshot["graph"], snapshot["policy"], snapshot["state_size"]
        network: nn.Module
        policy: Policy
        if graph:
            if operation := find_unlisted_operation(graph):
                require_trust(trust_code, f"its network uses the operation {operation}")
            if state_size:
                network = UnpackedStep(TracedNetwork(graph, weights), state_size)
            else:
                network = TracedNetwork(graph, {key.removeprefix("net."): array for key, array in weights.items()})
            weights = {key: array for key, array in weights.items() if not key.startswith("net.")}
        elif settings.network:
            require_trust(trust_code, "torch could not trace its network, which must be constructed from its code")
        create_network = (lambda *_: network) if graph else factories.get_network_factory(settings)
        with GlobalGenerators(0):  # Loading must not advance the caller's random generators.
            if isinstance(settings.algo, SacConfig):
                policy = create_sac_policy(create_network, input_size, flat_action_space, snapshot["mask_size"])
            else:
                policy = create_policy(create_network, input_size, flat_action_space, 0.0, snapshot["mask_size"])
        load_arrays(policy.eval(), weights, strict=not graph)
        action_scaling = load_action_scaling(snapshot["action_scaling"], self.action_space)
        self.agent = Agent(normalizer, policy, action_scaling, factories.get_observed_limits(settings))

    @cached_property
    def flattener(self) -> SpaceFlattener:
        """Of the stored spaces, or of the env's own where they are not stored."""
        if None not in self._stored_spaces:
            return SpaceFlattener(deserialize_space(self._stored_spaces[0]), deserialize_space(self._stored_spaces[1]))
        factory = create_env_factory(self.settings)
        # A script may lack the guard that subprocesses need, and the fast engine starts soonest.
        if isinstance(factory, CustomEnvFactory):
            require_trust(self._may_make_env, f"its spaces are not stored, so {factory.env_spec.name} must be made")
            factory = replace(factory, subprocesses=False)
        else:
            factory = replace(factory, engine=None, python=None)
        with GlobalGenerators(0), closing(factory.create_env(1, 1, [0])) as env:
            if isinstance(env, CustomVectorEnv):
                return env.flattener
            return SpaceFlattener(env.single_observation_space, env.single_action_space)

    def to_function(self, mode: ActionMode | None, seed: int | None) -> LoadedPolicy:
        """Return the policy in the action `mode`, or in the saved one if that is None. `seed` seeds its sampling."""
        return LoadedPolicy(self.agent, self.flattener, mode or self.action_mode, seed, list(self.settings.limits))


class LoadedPolicy:
    """Calling it on an observation gives an action. Where the observation space is a Box, it also takes a batch."""

    action_mode: str
    """`"deterministic"` if it returns the mean action, and `"stochastic"` if it samples."""
    needs_cost: bool
    """Whether it observes the episode's accumulated cost, as under a limit on the tail."""
    needs_action_mask: bool
    """Whether it was trained with `info["action_mask"]`."""
    is_recurrent: bool
    """Whether it remembers the episode's earlier observations, until `reset`."""

    def __init__(
        self, agent: Agent, flattener: SpaceFlattener, mode: ActionMode, seed: int | None, cost_names: list[str]
    ) -> None:
        self.action_mode, self._agent, self._flattener = mode.value, agent, flattener
        self.needs_cost, self._cost_names = agent.cost_limits is not None, cost_names
        self._rng = np.random.default_rng(seed) if mode is ActionMode.STOCHASTIC else None
        space = flattener.observation_space
        self._box_shape = space.shape if isinstance(space, Box) else None
        self.needs_action_mask, self.is_recurrent = bool(agent.policy.mask_size), bool(agent.policy.state_size)
        self._accumulated_costs: np.ndarray | None = None
        self._states: np.ndarray | None = None
        self._is_first_step: Any = False
        """Marks the episodes of a batch that `reset` has just started."""

    def __call__(self, observation: Any, cost: Any = None, action_mask: Any = None) -> Any:
        """Return the action. If the policy `needs_cost`, `cost` is the previous step's, by name under named limits.

        If it `needs_action_mask`, `action_mask` is the one in the info that came with `observation`.
        """
        flattener, expected_shape = self._flattener, self._box_shape
        if expected_shape is not None and (shape := (observation := np.asarray(observation)).shape) != expected_shape:
            if shape[1:] != expected_shape:
                raise UserError(f"this policy takes observations of shape {expected_shape}, got shape {shape}")
            actions = self._compute_actions(np.asarray(observation, float).reshape(shape[0], -1), cost, action_mask)
            return np.array([flattener.unflatten_action(action) for action in actions])
        return flattener.unflatten_action(
            self._compute_actions(flattener.flatten_observation(observation)[None], cost, action_mask)[0]
        )

    def _compute_actions(self, observations: np.ndarray, cost: Any, action_mask: Any) -> np.ndarray:
        batch_size = len(observations)
        masks = self._convert_masks(action_mask, batch_size)
        if self.needs_cost or self.is_recurrent:
            if self._states is not None and len(self._states) != batch_size:
                raise UserError(
                    f"the episodes began with {len(self._states)} observations, got {batch_size}; call policy.reset()"
                )
            if self.needs_cost:
                self._accumulated_costs = self._add_cost(cost, batch_size)
            if self._states is None:
                self._states = self._agent.create_states(batch_size)
        return self._agent.act(observations, self._rng, self._accumulated_costs, masks, self._states).env_actions

    def _convert_masks(self, action_mask: Any, batch_size: int) -> np.ndarray | None:
        if not self.needs_action_mask:
            if action_mask is not None:
                raise UserError('this policy was trained without info["action_mask"], and cannot follow action_mask')
            return None
        if action_mask is None:
            raise UserError(
                'this policy was trained with action masks: call policy(observation, action_mask=info["action_mask"])'
            )
        return self._flattener.flatten_action_masks(action_mask, batch_size)

    def _add_cost(self, cost: Any, batch_size: int) -> np.ndarray:
        """Return the accumulated costs, as (batch, constraint). An episode's first call has no previous step."""
        names, totals = self._cost_names, self._accumulated_costs
        if totals is None:
            # A loop that carries its last cost over a reset must not charge it to the new episode.
            return np.zeros((batch_size, len(names)))
        if cost is None:
            raise UserError(
                "this policy observes its accumulated cost: call policy(observation, cost=previous_step_cost),"
                " or policy.reset() to start an episode"
            )
        if names != [""] and not (isinstance(cost, Mapping) and cost.keys() >= set(names)):
            raise UserError(f"cost must be a dict with the keys {', '.join(names)}, got {cost!r}")
        try:
            step_costs = [
                np.broadcast_to(np.asarray(cost[name] if name else cost, float), batch_size) for name in names
            ]
        except (TypeError, ValueError) as error:
            raise UserError(f"cost must be a number, or one for each observation, got {cost!r}") from error
        if not np.isfinite(step_costs).all():
            raise UserError(f"cost must be finite, got {cost!r}")
        totals = totals + np.transpose(step_costs)
        totals[self._is_first_step], self._is_first_step = 0.0, False
        return totals

    def reset(self, mask: Any = None) -> None:
        """Start a new episode, with no accumulated cost and no memory. The sampling is not reseeded.

        In a batch, `mask` has a boolean for each observation, and only those that are true start a new episode.
        """
        if mask is None or self._states is None:
            self._accumulated_costs = self._states = None
            self._is_first_step = False
            return
        if (mask := np.asarray(mask)).dtype != bool or mask.shape != (len(self._states),):
            raise UserError(f"mask must have {len(self._states)} booleans, got {mask!r}")
        self._states[mask], self._is_first_step = 0.0, self._is_first_step | mask
