"""The recurrent network of `network=lstm`. With s_t the normalized observation,

    x_t = MLP(s_t)
    i, f, o = σ(W x_t + U h_{t−1} + b),        g = tanh(W x_t + U h_{t−1} + b),        each with its own rows
    c_t = f c_{t−1} + i g,        h_t = o tanh(c_t)
    y_t = V [x_t, h_t] + b_y.

x_t skips the LSTM, as in Stooke, Achiam and Abbeel (2020), so training starts near the feed-forward network.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from cpid.safe_rl.kernels.recurrence import backpropagate_recurrence, run_recurrence
from cpid.safe_rl.networks import Mlp
from cpid.safe_rl.sequences import unroll_steps

_MAX_INITIAL_TIMESCALE = 50


class Lstm(nn.Module):
    """An MLP of `hidden_sizes`, an LSTM of `lstm_size` units, and a linear layer on both. Its state is [h, c]."""

    def __init__(self, inputs: int, outputs: int, hidden_sizes: Sequence[int], activation: str, lstm_size: int) -> None:
        super().__init__()
        *first_sizes, width = hidden_sizes
        self.encoder, self.activation = Mlp(inputs, width, first_sizes, activation), activation
        self.input_weight, self.recurrent_weight = (
            nn.Parameter(nn.init.orthogonal_(torch.empty(4 * lstm_size, size))) for size in (width, lstm_size)
        )
        # Each unit starts with its own timescale (Tallec and Ollivier 2018), so that early gradients reach far back.
        forget_bias = torch.logspace(0, 1, lstm_size, _MAX_INITIAL_TIMESCALE).log()
        self.gate_bias = nn.Parameter(torch.cat([-forget_bias / 2, forget_bias, torch.zeros(2 * lstm_size)]))
        self.output_weight = nn.Parameter(nn.init.orthogonal_(torch.empty(outputs, width + lstm_size)))
        self.output_bias = nn.Parameter(torch.zeros(outputs))
        self.recurrent_state_size = 2 * lstm_size

    def forward(self, inputs: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        outputs, states = self.unroll(inputs[None], states, torch.zeros_like(inputs[None, :, 0], dtype=torch.bool))
        return outputs[0], states[0]

    def unroll(self, inputs: Tensor, states: Tensor, episode_starts: Tensor) -> tuple[Tensor, Tensor]:
        """Return what `unroll_steps` would. The layers outside the recurrence take all time steps at once."""
        shape = inputs.shape[:2]
        features = getattr(torch, self.activation)(self.encoder(inputs.flatten(0, 1)))
        projections = linear(features, self.input_weight, self.gate_bias).unflatten(0, shape)
        arguments = projections, self.recurrent_weight, states, episode_starts
        has_kernels = inputs.is_cpu and inputs.dtype == torch.float32 and not torch.compiler.is_compiling()
        hidden, states = (_KernelRecurrence.apply if has_kernels else _apply_torch_recurrence)(*arguments)
        # The batch is the last axis, where BLAS computes a narrow layer faster.
        outputs = self.output_weight @ torch.cat([features, hidden.flatten(0, 1)], dim=1).T
        return (outputs.T + self.output_bias).unflatten(0, shape), states

    def scale_outputs(self, factor: float | Tensor) -> None:
        self.output_weight.mul_(factor)
        self.output_bias.mul_(factor)


def _step_cell(weight: Tensor, projections: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
    hidden, cell = states.chunk(2, dim=1)
    input_gate, forget_gate, output_gate, candidate = (projections + linear(hidden, weight)).chunk(4, dim=1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    hidden = output_gate.sigmoid() * cell.tanh()
    return hidden, torch.cat([hidden, cell], dim=1)


def _apply_torch_recurrence(
    projections: Tensor, weight: Tensor, states: Tensor, episode_starts: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each step's h and state, on any device and with derivatives of any order."""
    return unroll_steps(partial(_step_cell, weight), projections, states, episode_starts)


def _to_array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy(force=True))


class _KernelRecurrence(torch.autograd.Function):
    """`_apply_torch_recurrence` by the CPU kernels. No gradient passes through the initial or the returned states."""

    @staticmethod
    def forward(context: Any, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        projections, weight, states, episode_starts = tensors
        context.save_for_backward(*tensors)
        all_states, *context.arrays = run_recurrence(*map(_to_array, (projections, weight.T, states, episode_starts)))
        context.mark_non_differentiable(states := torch.from_numpy(all_states))
        context.set_materialize_grads(False)
        return torch.from_numpy(all_states[..., : weight.shape[1]]), states

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        projections, weight, _, episode_starts = context.saved_tensors
        if torch.is_grad_enabled():  # The gradient is to be differentiated again.
            hidden, _ = _apply_torch_recurrence(*context.saved_tensors)
            gradients = torch.autograd.grad(hidden, (projections, weight), output_gradients[0], create_graph=True)
            return *gradients, None, None
        gates, previous_hidden, cells = context.arrays
        arrays = _to_array(output_gradients[0]), _to_array(weight), gates, cells, _to_array(episode_starts)
        gradient = torch.from_numpy(backpropagate_recurrence(*arrays))
        return gradient, gradient.flatten(0, 1).T @ torch.from_numpy(previous_hidden).flatten(0, 1), None, None
