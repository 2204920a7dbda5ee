"""The state-value critics of the reward and of each cost: their advantages, and their regression."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cpid.safe_rl import losses
from cpid.safe_rl.arrays import Array, Gradients, convert_like, select_indices
from cpid.safe_rl.networks import Critic, NetworkFactory, apply_network, convert_inputs
from cpid.safe_rl.rollout import Rollout
from cpid.safe_rl.sequences import SequenceLayout, Sequences, get_state_size, select_inputs, unroll_network
from cpid.safe_rl.serialization import load_arrays, to_arrays
from cpid.safe_rl.updates.interface import MinibatchOptimizer

CHUNK_SIZE = 1024
"""This many rows of activations fit the CPU's cache."""


class CriticEstimates(NamedTuple):
    """The critics on one rollout. The arrays are (time, env, objective)."""

    values: np.ndarray
    advantages: np.ndarray
    sequences: list[Sequences]
    """The inputs of each recurrent critic."""


class CriticSet:
    """Critic 0 is the reward's. Recurrent critics carry their own `states` from one rollout to the next."""

    def __init__(
        self, create_network: NetworkFactory, input_size: int, cost_names: Sequence[str], device: torch.device
    ) -> None:
        self.input_size, self.names, self.device = input_size, [None, *cost_names], device
        self.critics = [Critic(create_network(input_size, 1)) for _ in self.names]
        self.modules = nn.ModuleList(self.critics).to(device).eval()
        self.states: np.ndarray | None = None
        """As (critic, env, state)."""

    def _to_inputs(self, inputs: np.ndarray) -> Tensor:
        """A policy's inputs may end with an action mask."""
        return torch.as_tensor(inputs[..., : self.input_size], device=self.device).contiguous()

    @torch.no_grad()
    def evaluate_rollout(
        self, rollout: Rollout, layout: SequenceLayout | None, discount: float, gae_lambdas: np.ndarray
    ) -> CriticEstimates:
        """`discount` is per env step, and `gae_lambdas` per action. Recurrent critics need a `layout`."""
        if layout:
            values, sequences = self._unroll_critics(rollout, layout)
            # A memory tells the step after a time limit from every sample, so its value would be fitted only to
            # itself. It would drift, and the policy would follow.
            final_values = values[:-1].mean(axis=(0, 1))
        else:
            values, final_values, sequences = *map(self._predict_values, (rollout.inputs, rollout.final_inputs)), []
        next_values, boundary = values[1:].copy(), rollout.episode_boundary
        # A time limit is not part of the task, so the value is bootstrapped past it.
        next_values[boundary] = final_values
        next_values[rollout.get_terminal_mask(discount)] = 0.0
        discounts = discount**rollout.action_repeat, gae_lambdas
        advantages = losses.compute_gae(rollout.rewards_and_costs, values[:-1], next_values, boundary, *discounts)
        return CriticEstimates(values[:-1], advantages, sequences)

    def _predict_values(self, inputs: np.ndarray) -> np.ndarray:
        if not inputs.size:
            return np.zeros((0, len(self.critics)), np.float32)
        rows = self._to_inputs(inputs).flatten(0, -2)
        values = torch.stack([apply_in_chunks(critic, rows) for critic in self.critics], dim=1)
        return values.numpy(force=True).reshape(*inputs.shape[:-1], len(self.critics))

    def _unroll_critics(self, rollout: Rollout, layout: SequenceLayout) -> tuple[np.ndarray, list[Sequences]]:
        """Return the values of the rollout's inputs, and advance `states`."""
        inputs = self._to_inputs(rollout.inputs)
        if self.states is None:
            shape = len(self.critics), inputs.shape[1], get_state_size(self.critics[0].net)
            self.states = np.zeros(shape, np.float32)
        values, sequences, next_states = [], [], []
        for critic, initial_states in zip(self.critics, torch.as_tensor(self.states, device=self.device), strict=True):
            outputs, states = unroll_network(critic.net, inputs[:-1], initial_states, layout.episode_starts)
            last_outputs, _ = critic.net(inputs[-1], states[-1].clone())
            values.append(critic.to_values(torch.cat([outputs, last_outputs[None]])))
            sequences.append(layout.split_inputs(inputs[:-1], initial_states, states))
            next_states.append(states[-1])
        self.states = torch.stack(next_states).numpy(force=True)
        return torch.stack(values, dim=-1).numpy(force=True), sequences

    def convert_inputs(self, inputs: Tensor) -> Array:
        """Return a feed-forward policy's `inputs` as the critics take them fastest."""
        return convert_inputs(self.critics[0].net, inputs[:, : self.input_size])

    def fit_targets(
        self, optimizer: MinibatchOptimizer, batches: list[Any], targets: list[Tensor], minibatch_indices: list[Array]
    ) -> None:
        """`batches` are each critic's inputs, or those that all share."""
        target_columns = [convert_like(target, batches[0])[:, None] for target in targets]
        for indices in minibatch_indices:
            minibatches = [select_inputs(batch, indices) for batch in batches] * (len(targets) // len(batches))
            gradients: Gradients = {}
            for critic, target, (inputs, rows) in zip(self.critics, target_columns, minibatches, strict=True):
                predictions, backpropagate = apply_network(critic.net, inputs)
                errors = losses.differentiate_squared_error(predictions, select_indices(target, rows))
                gradients |= backpropagate(errors)
            optimizer.step(gradients)

    def get_weights(self) -> dict[str, Any]:
        return to_arrays(self.modules)

    def load_weights(self, weights: Mapping[str, Any], cost_names: Sequence[str]) -> None:
        stored_names = [None, *cost_names]
        for critic, name in zip(self.critics, self.names, strict=True):
            if name in stored_names:
                prefix = f"{stored_names.index(name)}."
                arrays = {key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)}
                if arrays:  # An off-policy run's critics have other keys.
                    load_arrays(critic, arrays)


def apply_in_chunks(network: Callable[[Any], Tensor], inputs: Tensor | Sequences) -> Tensor:
    if isinstance(inputs, Sequences):
        return network(inputs)
    return torch.cat([network(chunk) for chunk in inputs.split(CHUNK_SIZE)])
