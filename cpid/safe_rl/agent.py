"""The agent: normalize the observation, apply the policy, and scale the action to the env's bounds.

Training, evaluation, `load_policy` and the video all act through `Agent.act`, and export through `AgentModule`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from torch import Tensor, nn

from cpid.core.errors import RunFailure, UserError
from cpid.safe_rl.networks import compute_outputs
from cpid.safe_rl.normalizer import OBSERVATION_CLIP, Normalizer
from cpid.safe_rl.policy import Policy

# Some envs write "unbounded" as the largest float.
_MAX_FINITE_BOUND = 1e30
# Too wide a range costs less than too narrow a one: the noise shrinks geometrically, and the mean moves linearly.
_OPEN_HALF_RANGE_PER_BOUND = 3
_MIN_DIVISOR = 1e-20


class ActionScaling(NamedTuple):
    """Maps the policy's [−1, 1] to `center` ± `half_range`, and clips to the bounds. Fields are arrays or tensors."""

    center: Any
    half_range: Any
    low: Any
    high: Any

    def __call__(self, actions: Any) -> Any:
        return (self.center + self.half_range * actions).clip(self.low, self.high)


def find_bounded_dimensions(space: Box) -> np.ndarray:
    """Return a boolean for each dimension of the flattened `space`."""
    return np.maximum(abs(space.low.astype(float)), abs(space.high.astype(float))).ravel() < _MAX_FINITE_BOUND


def create_action_scaling(space: Space, shift_open_bounds: bool = True) -> ActionScaling | None:
    """Return the scaling of a Box, or None for Discrete actions.

    A dimension with an infinite bound has the range [−1, 1]. If its other bound excludes 0, every sample from that
    range could be clipped, which leaves no gradient; `shift_open_bounds` starts the range at that bound instead.
    """
    if not isinstance(space, Box):
        return None
    low, high = np.array([space.low.ravel(), space.high.ravel()], float)
    is_bounded = find_bounded_dimensions(space)
    nearest_to_zero = np.zeros_like(low).clip(low, high) * shift_open_bounds
    open_half_range = (_OPEN_HALF_RANGE_PER_BOUND * abs(nearest_to_zero)).clip(min=1)
    open_center = nearest_to_zero + np.sign(nearest_to_zero) * open_half_range
    start, end = np.where(is_bounded, [low, high], [open_center - open_half_range, open_center + open_half_range])
    return ActionScaling((end + start) / 2, (end - start) / 2, low, high)


def load_action_scaling(arrays: Sequence[np.ndarray] | None, space: Space) -> ActionScaling | None:
    """Return the stored scaling. A snapshot without one is scaled by the declared action `space` alone."""
    return ActionScaling(*arrays) if arrays else create_action_scaling(space, shift_open_bounds=False)


class AgentStep(NamedTuple):
    """Each field has a row for each env."""

    env_actions: np.ndarray
    """What the env receives."""
    actions: np.ndarray
    """The policy's samples, before scaling."""
    inputs: np.ndarray
    """The normalized observations, and then the accumulated costs, the previous action and the mask, where used."""
    outputs: np.ndarray
    """The network's outputs."""


@dataclass
class Agent:
    """Acts on the CPU."""

    normalizer: Normalizer
    policy: Policy
    action_scaling: ActionScaling | None
    cost_limits: np.ndarray | None = None
    """Each constraint's limit, if the policy observes the accumulated costs."""

    @property
    def input_size(self) -> int:
        cost_count = 0 if self.cost_limits is None else len(self.cost_limits)
        return len(self.normalizer.mean) + cost_count + self.policy.previous_action_size + self.policy.mask_size

    def create_states(self, num_envs: int) -> np.ndarray:
        """Return the states at an episode's start: a recurrent network's own, and then the previous action."""
        return np.zeros((num_envs, self.policy.state_size + self.policy.previous_action_size), np.float32)

    def compute_inputs(
        self,
        observations: np.ndarray,
        accumulated_costs: np.ndarray | None,
        action_masks: np.ndarray | None = None,
        states: Any = None,
    ) -> np.ndarray:
        """Return the policy's inputs. `accumulated_costs` are the episodes' so far, as (env, constraint)."""
        parts: list[Any] = [self.normalizer(observations)]
        if self.cost_limits is not None:
            parts.append(_encode_costs(accumulated_costs, self.cost_limits))
        if self.policy.state_size:
            parts.append(states[:, self.policy.state_size :])
        if self.policy.mask_size:
            if action_masks is None:
                raise UserError('this policy was trained with info["action_mask"], which the env does not give')
            parts.append(action_masks)
        return np.hstack(parts, dtype=np.float32) if len(parts) > 1 else parts[0]

    def act(
        self,
        observations: np.ndarray,
        rng: np.random.Generator | None,
        accumulated_costs: np.ndarray | None = None,
        action_masks: np.ndarray | None = None,
        states: Any = None,
    ) -> AgentStep:
        """Act on flat `observations`, as (env, observation). Sample with `rng`, or take the mode if it is None.

        `states` come from `create_states`, and are advanced in place. The caller zeroes those of a new episode.
        """
        inputs = self.compute_inputs(observations, accumulated_costs, action_masks, states)
        policy, scaling, size = self.policy, self.action_scaling, self.policy.state_size
        outputs = compute_outputs(policy.net, policy.drop_masks(inputs), states[:, :size] if size else None)
        actions = policy.select_actions(outputs := policy.apply_masks(outputs, inputs), rng)
        if size:
            states[:, size:] = encode_previous_actions(policy, scaling, actions)
        return AgentStep(scaling(actions) if scaling else actions, actions, inputs, outputs)


def encode_previous_actions(policy: Any, scaling: ActionScaling | None, actions: Any) -> Any:
    """Return the policy's `actions` as a recurrent network's next inputs. Box actions are clipped as the env's are."""
    if not scaling:
        return policy.encode_actions(actions)
    return (scaling(actions) - scaling.center) / scaling.half_range.clip(min=_MIN_DIVISOR)


def _encode_costs(accumulated_costs: Any, limits: Any) -> Any:
    """Return inputs that are −1 at no cost and 1 at the limit. Running moments would follow training's early costs."""
    return (2 * accumulated_costs / limits.clip(min=_MIN_DIVISOR) - 1).clip(-3, 3)


class AgentModule(nn.Module):
    """`Agent.act` as a torch module, from float32 observations as far as the network's outputs and next states."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.policy, normalizer = agent.policy, agent.normalizer
        self.mean, self.scale = map(_to_tensor, (normalizer.mean, normalizer.scale))
        self.powers = torch.ones_like(self.mean)
        self.powers[normalizer.columns] = normalizer.power
        self.cost_limits = None if agent.cost_limits is None else _to_tensor(agent.cost_limits)

    def forward(
        self,
        observation: Tensor,
        accumulated_cost: Tensor | None = None,
        action_mask: Tensor | None = None,
        state: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """The parameters are named as the inputs of an exported model."""
        inputs = ((observation**self.powers - self.mean) * self.scale).clip(-OBSERVATION_CLIP, OBSERVATION_CLIP)
        if self.cost_limits is not None:
            inputs = torch.cat([inputs, _encode_costs(accumulated_cost, self.cost_limits)], dim=1)
        if state is None:
            outputs, next_states = self.policy.net(inputs), []
        else:
            size = self.policy.state_size
            outputs, *next_states = self.policy.net(torch.cat([inputs, state[:, size:]], dim=1), state[:, :size])
        return self.policy.apply_masks(outputs, action_mask), *next_states


def _to_tensor(array: np.ndarray) -> Tensor:
    return torch.tensor(array, dtype=torch.float32)


@contextmanager
def use_one_torch_thread() -> Iterator[None]:
    """Networks this small gain nothing from more, and the results then do not depend on `threads`."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def require_finite_networks(*networks: nn.Module) -> None:
    """Fail the run if a parameter of `networks` is a NaN or an infinity."""
    for network in networks:
        require_finite(nn.utils.parameters_to_vector(network.parameters()).numpy(force=True), "the networks")


def require_finite(values: np.ndarray, source: str) -> None:
    """Fail the run if `values`, which `source` describes, hold a NaN or an infinity."""
    if not np.isfinite(values).all():
        raise RunFailure(f"NaN or infinity in {source}; the last good checkpoint is kept")
