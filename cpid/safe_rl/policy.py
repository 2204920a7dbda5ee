"""Policies for continuous and for discrete actions, around any network."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from gymnasium.spaces import Discrete, MultiDiscrete, Space, flatdim
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from cpid.safe_rl.arrays import Array, Gradients, convert_like, get_namespace
from cpid.safe_rl.mlp_passes import ParameterViews
from cpid.safe_rl.networks import NetworkFactory
from cpid.safe_rl.sequences import Sequences, get_state_size

# It is finite, so that an entropy has no 0 × ∞.
_EXCLUDED_LOGIT = -1e30


class Policy(nn.Module):
    """Calling it on normalized observations, as (batch, input), gives its network's outputs, as (batch, output).

    With a `mask_size`, that many last inputs are the action mask, which the network does not see. With a
    `state_size`, the network is recurrent, and the policy takes `Sequences`.
    """

    previous_action_size = 0
    """That many inputs of a recurrent network, after the others, encode the previous action."""

    def __init__(self, net: nn.Module, mask_size: int = 0) -> None:
        super().__init__()
        self.net, self.mask_size, self.state_size = net, mask_size, get_state_size(net)

    def forward(self, observations: Tensor | Sequences) -> Tensor:
        if not isinstance(observations, Sequences):
            return self.apply_masks(self.net(self.drop_masks(observations)), observations)
        outputs = replace(observations, inputs=self.drop_masks(observations.inputs)).compute_outputs(self.net)
        return self.apply_masks(outputs, observations.inputs[observations.is_valid]) if self.mask_size else outputs

    def drop_masks(self, inputs: Array) -> Array:
        """Return the part of `inputs` that networks see."""
        if not self.mask_size:
            return inputs
        part = inputs[..., : -self.mask_size]
        return np.ascontiguousarray(part) if isinstance(part, np.ndarray) else part

    def apply_masks(self, outputs: Array, inputs: Array) -> Array:
        """Return the logits `outputs`, with a probability of 0 for each action that the masks in `inputs` exclude."""
        if not self.mask_size:
            return outputs
        return get_namespace(outputs).where(inputs[:, -self.mask_size :] > 0, outputs, _EXCLUDED_LOGIT)

    def compute_modes(self, outputs: Array) -> Array:
        """Return the deterministic action for each row of `outputs`."""
        raise NotImplementedError

    def select_actions(self, outputs: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        """Sample an action for each row of `outputs` with `rng`, or return the modes if it is None."""
        raise NotImplementedError

    def compute_log_probs(self, outputs: Array, actions: Array) -> Array:
        """Return log π(a|s) as (batch,), up to a constant that cancels in every ratio."""
        raise NotImplementedError

    def backpropagate_log_probs(
        self, outputs: np.ndarray, actions: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, Gradients]:
        """Return the gradient of Σ `weights` log π(a|s) in `outputs`, and in the parameters outside `net`."""
        raise NotImplementedError

    def distribution(self, observations: Tensor | Sequences) -> Distribution:
        """Return π(·|s) at `observations`, for its entropy or for `torch.distributions.kl_divergence`."""
        return self.create_distribution(self(observations))

    def create_distribution(self, outputs: Tensor) -> Distribution:
        """Return the distribution that the network's `outputs` parameterize."""
        raise NotImplementedError

    def frozen(self) -> Policy:
        """Return a copy without gradients."""
        return copy.deepcopy(self).requires_grad_(False)

    def get_action_std(self) -> float | None:
        """Return the mean standard deviation of the action noise, or None for Discrete actions."""
        return None


class GaussianPolicy(Policy):
    """Outputs the mean, on a scale where bounded actions span ±1."""

    def __init__(self, net: nn.Module, action_size: int, initial_log_std: float) -> None:
        super().__init__(net)
        self.log_std = nn.Parameter(torch.full((action_size, 1), initial_log_std))
        self._views = ParameterViews()

    def compute_modes(self, outputs: Array) -> Array:
        return outputs

    def select_actions(self, outputs: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        if rng is None:
            return outputs
        return outputs + (np.exp(self._get_log_std(outputs)) * rng.standard_normal(outputs.T.shape, np.float32)).T

    def _get_log_std(self, template: Array) -> Array:
        views = isinstance(template, np.ndarray) and self._views.get_arrays([self.log_std])
        return views[0] if views else convert_like(self.log_std, template)

    def _standardize_actions(self, outputs: Array, actions: Array) -> tuple[Array, Array]:
        """Return (a − μ) / σ with the batch as the last axis, where a few actions are processed fastest, and log σ."""
        log_std = self._get_log_std(outputs)
        return (actions.T - outputs.T) * get_namespace(outputs).exp(-log_std), log_std

    def compute_log_probs(self, outputs: Array, actions: Array) -> Array:
        deviations, log_std = self._standardize_actions(outputs, actions)
        return -0.5 * (deviations * deviations).sum(0) - log_std.sum()

    def backpropagate_log_probs(
        self, outputs: np.ndarray, actions: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, Gradients]:
        deviations, log_std = self._standardize_actions(outputs, actions)
        weighted = weights * deviations
        log_std_gradient = (weighted * deviations - weights).sum(1, np.float32, keepdims=True)
        return (weighted * np.exp(-log_std)).T, {self.log_std: log_std_gradient}

    def create_distribution(self, outputs: Tensor) -> Distribution:
        normal = Normal(outputs, self.log_std.T.exp(), validate_args=False)
        return Independent(normal, 1, validate_args=False)

    def get_action_std(self) -> float | None:
        return self.log_std.exp().mean().item()


class CategoricalPolicy(Policy):
    """Outputs logits."""

    def compute_modes(self, outputs: Array) -> Array:
        return outputs.argmax(1)

    def select_actions(self, outputs: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        return self.compute_modes(outputs if rng is None else outputs + rng.gumbel(size=outputs.T.shape).T)

    def compute_probabilities(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def encode_actions(self, actions: Array) -> Array:
        """Return one-hot rows."""
        return actions[:, None] == get_namespace(actions).arange(self.previous_action_size)

    def compute_log_probs(self, outputs: Array, actions: Array) -> Array:
        log_probs = torch.as_tensor(outputs.T).log_softmax(0).gather(0, torch.as_tensor(actions[None]))
        return convert_like(log_probs, outputs)[0]

    def backpropagate_log_probs(
        self, outputs: np.ndarray, actions: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, Gradients]:
        is_taken = actions == np.arange(outputs.shape[1])[:, None]
        return (weights * (is_taken - torch.from_numpy(outputs.T).softmax(0).numpy())).T, {}

    def create_distribution(self, outputs: Tensor) -> Distribution:
        return Categorical(logits=outputs, validate_args=False)


class MultiCategoricalPolicy(CategoricalPolicy):
    """Outputs the logits of independent choices, which have `sizes` options each, one after another."""

    def __init__(self, net: nn.Module, sizes: Sequence[int], mask_size: int) -> None:
        super().__init__(net, mask_size)
        self.slices = [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes).tolist(), strict=True)]
        self.max_size = max(sizes)

    def compute_modes(self, outputs: Array) -> Array:
        return get_namespace(outputs).stack([outputs[:, columns].argmax(1) for columns in self.slices], 1)

    def compute_probabilities(self, outputs: Tensor) -> Tensor:
        return torch.cat([outputs[:, columns].softmax(1) for columns in self.slices], dim=1)

    def encode_actions(self, actions: Array) -> Array:
        arrays = get_namespace(actions)
        indices = actions + arrays.asarray([columns.start for columns in self.slices])
        return (indices[:, :, None] == arrays.arange(self.previous_action_size)).any(1)

    def compute_log_probs(self, outputs: Array, actions: Array) -> Array:
        distribution = self.create_distribution(torch.as_tensor(outputs))
        return convert_like(distribution.log_prob(torch.as_tensor(actions)), outputs)

    def backpropagate_log_probs(
        self, outputs: np.ndarray, actions: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, Gradients]:
        gradient = -self.compute_probabilities(torch.from_numpy(outputs)).numpy()
        gradient[np.arange(len(actions))[:, None], actions + [columns.start for columns in self.slices]] += 1
        return weights[:, None] * gradient, {}

    def create_distribution(self, outputs: Tensor) -> Distribution:
        parts = [outputs[:, columns] for columns in self.slices]
        padded = [nn.functional.pad(part, (0, self.max_size - part.shape[1]), value=_EXCLUDED_LOGIT) for part in parts]
        return Independent(super().create_distribution(torch.stack(padded, dim=1)), 1, validate_args=False)


def create_policy(
    create_network: NetworkFactory, input_size: int, space: Space, initial_log_std: float, mask_size: int = 0
) -> Policy:
    """Return the policy for the flat action `space`. `input_size` excludes the mask and the previous action."""
    network = create_network(input_size, output_size := flatdim(space))
    # A critic that remembers observations without actions would mistake an action's effect for news of the hidden
    # state, which biases the advantage. Only a network itself tells whether it is recurrent.
    if previous_action_size := output_size * bool(get_state_size(network)):
        network = create_network(input_size + previous_action_size, output_size)
    policy: Policy
    if isinstance(space, MultiDiscrete):
        policy = MultiCategoricalPolicy(network, space.nvec.tolist(), mask_size)
    elif isinstance(space, Discrete):
        policy = CategoricalPolicy(network, mask_size)
    else:
        policy = GaussianPolicy(network, output_size, initial_log_std)
    policy.previous_action_size = previous_action_size
    return policy
