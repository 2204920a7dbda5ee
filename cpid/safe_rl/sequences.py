"""Recurrent networks: their interface, and batches of sequences for backpropagation through time.

A recurrent network has a `recurrent_state_size`, and maps `inputs` and `states`, each with a row for each env, to its
outputs and its next states. An episode starts from a state of zeros.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cpid.safe_rl.arrays import Array, select_indices


def get_state_size(network: nn.Module) -> int:
    """Return 0 for a feed-forward network."""
    return int(getattr(network, "recurrent_state_size", 0))


def unroll_steps(
    step: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], inputs: Tensor, states: Tensor, episode_starts: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the states after each step, as (time, sequence, ...) like `inputs`."""
    all_outputs, all_states = [], []
    for step_inputs, is_start in zip(inputs, episode_starts, strict=True):
        outputs, states = step(step_inputs, states.masked_fill(is_start[:, None], 0.0))
        all_outputs.append(outputs)
        all_states.append(states)
    return torch.stack(all_outputs), torch.stack(all_states)


def unroll_network(network: Any, inputs: Tensor, states: Tensor, episode_starts: Tensor) -> tuple[Tensor, Tensor]:
    """Return `unroll_steps` of `network`, by its own faster `unroll` if it has one."""
    if unroll := getattr(network, "unroll", None):
        return unroll(inputs, states, episode_starts)
    return unroll_steps(network, inputs, states, episode_starts)


@dataclass(frozen=True)
class Sequences:
    """The inputs of a recurrent network. Its length is the number of sequences, and its samples are the valid steps."""

    inputs: Tensor
    """As (time, sequence, input)."""
    episode_starts: Tensor
    is_valid: Tensor
    """False for padding, and for a step that a vector env spent on a reset."""
    states: Tensor
    """Before the first step, as (sequence, state)."""

    def __len__(self) -> int:
        return len(self.states)

    @property
    def device(self) -> torch.device:
        return self.inputs.device

    def compute_outputs(self, network: nn.Module) -> Tensor:
        """Return the outputs as (sample, output)."""
        return unroll_network(network, self.inputs, self.states, self.episode_starts)[0][self.is_valid]


def select_inputs(inputs: Array | Sequences, indices: Array) -> tuple[Array | Sequences, Array]:
    """Return the rows or the sequences at `indices`, and the indices of their samples."""
    if not isinstance(inputs, Sequences):
        return select_indices(inputs, indices), indices
    sample_indices = inputs.is_valid.flatten().cumsum(0).view_as(inputs.is_valid) - 1
    is_valid, episode_starts = inputs.is_valid[:, indices], inputs.episode_starts[:, indices]
    selection = Sequences(inputs.inputs.index_select(1, indices), episode_starts, is_valid, inputs.states[indices])
    return selection, sample_indices[:, indices][is_valid]


class SequenceLayout:
    """Splits each env's steps of a rollout into sequences of one length, which is at most `max_length`.

    `episode_starts` and `is_valid` are (time, env).
    """

    def __init__(self, episode_starts: Tensor, is_valid: np.ndarray, max_length: int) -> None:
        step_count, num_envs = is_valid.shape
        self.chunk_count = math.ceil(step_count / max_length)
        self.length = math.ceil(step_count / self.chunk_count)
        positions = np.arange(self.chunk_count * self.length * num_envs).reshape(self.chunk_count, self.length, -1)
        positions = np.hstack(list(positions))
        is_sample = positions < is_valid.size
        positions *= is_sample
        is_sample &= is_valid.ravel()[positions]
        self.sample_indices = positions[is_sample]
        """Of each sample in the flattened rollout."""
        self.episode_starts = episode_starts
        self._positions, self._is_sample = (
            torch.as_tensor(array, device=episode_starts.device) for array in (positions, is_sample)
        )

    def split_inputs(self, inputs: Tensor, initial_states: Tensor, states: Tensor | None) -> Sequences:
        """`states` are those after each of the (time, env) `inputs`. A single chunk does not need them."""
        if states is not None:
            initial_states = torch.cat([initial_states, *states[self.length - 1 : -1 : self.length]])
        inputs, episode_starts = (tensor.flatten(0, 1)[self._positions] for tensor in (inputs, self.episode_starts))
        return Sequences(inputs, episode_starts, self._is_sample, initial_states)


class PackedStep(nn.Module):
    """A recurrent network as a function of one tensor, from [inputs, state] to [outputs, state], for tracing."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net, self.state_size = net, get_state_size(net)

    def forward(self, packed: Tensor) -> Tensor:
        return torch.cat(self.net(packed[:, : -self.state_size], packed[:, -self.state_size :]), dim=1)


class UnpackedStep(nn.Module):
    """The recurrent network whose `PackedStep` is `packed_step`."""

    def __init__(self, packed_step: nn.Module, state_size: int) -> None:
        super().__init__()
        self.packed_step, self.recurrent_state_size = packed_step, state_size

    def forward(self, inputs: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        packed, size = self.packed_step(torch.cat([inputs, states], dim=1)), self.recurrent_state_size
        return packed[:, :-size], packed[:, -size:]
