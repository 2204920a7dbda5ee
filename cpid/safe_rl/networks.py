"""The multilayer perceptron and the critic."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cpid.safe_rl.arrays import Array, Gradients
from cpid.safe_rl.mlp_passes import (
    KERNEL_ACTIVATIONS,
    MAX_KERNEL_WEIGHT_SIZE,
    KernelPass,
    ParameterViews,
    apply_torch_layers,
    backpropagate_gradient,
    backpropagate_to_inputs,
    compute_activations,
    to_kernel_array,
)
from cpid.safe_rl.sequences import Sequences

type NetworkFactory = Callable[[int, int], nn.Module]
"""From the numbers of inputs and outputs to a module that maps (batch, inputs) to (batch, outputs)."""

_TARGET_SCALE_DECAY = 0.9


class Mlp(nn.Module):
    """The default network, from (batch, `inputs`) to (batch, `outputs`), with `activation` after each hidden layer."""

    def __init__(
        self, inputs: int, outputs: int, hidden_sizes: Sequence[int] = (64, 64), activation: str = "relu"
    ) -> None:
        super().__init__()
        shapes = [(rows, columns) for columns, rows in pairwise([inputs, *hidden_sizes, outputs])]
        gains = [math.sqrt(2)] * len(hidden_sizes) + [1.0]
        weights = [nn.init.orthogonal_(torch.empty(shape), gain) for shape, gain in zip(shapes, gains, strict=True)]
        self.weights = nn.ParameterList(weights)
        self.biases = nn.ParameterList(torch.zeros(rows, 1) for rows, _ in shapes)
        # Faster to iterate than the ParameterLists.
        self.layer_parameters = list(chain.from_iterable(zip(self.weights, self.biases, strict=True)))
        self.activation, self._views = activation, ParameterViews()
        self._suits_kernels = activation in KERNEL_ACTIVATIONS and max(map(math.prod, shapes)) <= MAX_KERNEL_WEIGHT_SIZE

    def forward(self, inputs: Tensor) -> Tensor:
        array = to_kernel_array(inputs)
        if array is None or inputs.requires_grad or not (views := self.get_parameter_views()):
            return apply_torch_layers(inputs, self.layer_parameters, self.activation)
        activations = compute_activations(array, views, self.activation)
        if not torch.is_grad_enabled():
            return torch.from_numpy(activations[-1])
        return KernelPass.apply((activations, views, self.activation), inputs, *self.layer_parameters)

    def get_parameter_views(self) -> list[np.ndarray] | None:
        """Return the parameters as arrays, or None if the CPU kernels cannot compute this network."""
        return self._views.get_arrays(self.layer_parameters) if self._suits_kernels else None

    def scale_outputs(self, factor: float | Tensor) -> None:
        for parameter in self.layer_parameters[-2:]:
            parameter.mul_(factor)


def _get_kernel_parameters(network: nn.Module) -> list[np.ndarray] | None:
    # A subclass may compute something else.
    return network.get_parameter_views() if type(network) is Mlp else None


def has_kernels(network: nn.Module) -> bool:
    """Return whether `apply_network` takes NumPy arrays for `network`."""
    return bool(_get_kernel_parameters(network))


def convert_inputs(network: nn.Module, inputs: Any) -> Array:
    """Return `inputs` as a NumPy array if `apply_network` can then bypass torch, and otherwise unchanged."""
    array = to_kernel_array(inputs) if has_kernels(network) else None
    return inputs if array is None else array


def apply_network(network: Any, inputs: Array) -> tuple[Array, Callable[[Array], Gradients]]:
    """Return the outputs at the result of `convert_inputs`, and a function from their gradient to the parameters'."""
    if not isinstance(inputs, np.ndarray):
        outputs = inputs.compute_outputs(network) if isinstance(inputs, Sequences) else network(inputs)
        return outputs.detach(), partial(compute_gradients, network, outputs)
    parameters = network.get_parameter_views()
    *activations, outputs = compute_activations(inputs, parameters, network.activation)

    def backpropagate(output_gradient: np.ndarray) -> Gradients:
        gradients = backpropagate_gradient(output_gradient, activations, parameters, network.activation)
        return dict(zip(network.layer_parameters, gradients, strict=True))

    return outputs, backpropagate


def differentiate_inputs(network: Any, inputs: Array, start: int) -> tuple[Array, Callable[[Array], Array]]:
    """Return the outputs as `apply_network` does, and a function from their gradient to that of `inputs[:, start:]`."""
    if isinstance(inputs, Tensor):
        outputs = network(inputs := inputs.detach().requires_grad_())
        return outputs.detach(), lambda gradient: torch.autograd.grad(outputs, inputs, gradient)[0][:, start:]
    parameters = network.get_parameter_views()
    *activations, outputs = compute_activations(inputs, parameters, network.activation)
    options = {"activations": activations, "parameters": parameters, "activation": network.activation, "start": start}
    return outputs, partial(backpropagate_to_inputs, **options)


def compute_gradients(network: nn.Module, outputs: Tensor, output_gradient: Tensor) -> Gradients:
    """Return the gradients of the parameters of `network`, by autograd."""
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(outputs, parameters, output_gradient, allow_unused=True)
    return dict(zip(parameters, gradients, strict=True))


def compute_outputs(network: Any, inputs: np.ndarray, states: np.ndarray | None = None) -> np.ndarray:
    """Return the outputs of a network on the CPU, without a gradient. `inputs` are C-contiguous and float32.

    A recurrent network needs `states`, which are advanced in place.
    """
    if parameters := _get_kernel_parameters(network):
        return compute_activations(inputs, parameters, network.activation)[-1]
    with torch.inference_mode():
        if states is None:
            return network.forward(torch.from_numpy(inputs)).numpy(force=True)
        outputs, next_states = network.forward(torch.from_numpy(inputs), torch.tensor(states))
        states[:] = next_states.numpy(force=True)
        return outputs.numpy(force=True)


@torch.no_grad()
def scale_outputs(network: nn.Module, factor: float | Tensor) -> None:
    """Multiply a network's outputs by `factor` from now on, if it offers that."""
    if scale := getattr(network, "scale_outputs", None):
        scale(factor)


class Critic(nn.Module):
    """Fits standardized targets, so learning is independent of the scale of its reward or cost."""

    shift: Tensor
    scale: Tensor

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net
        self.register_buffer("shift", torch.zeros(()))
        self.register_buffer("scale", torch.zeros(()))

    def forward(self, observations: Tensor) -> Tensor:
        return self.to_values(self.net(observations))

    def to_values(self, outputs: Tensor) -> Tensor:
        """Return the values that the network's `outputs` stand for."""
        return outputs.squeeze(-1) * self.scale + self.shift

    @torch.no_grad()
    def standardize_targets(self, targets: Tensor, mean_error: Tensor) -> Tensor:
        """Add `mean_error` to the shift, update the scale, and return `targets` in the network's units."""
        ema_decay = _TARGET_SCALE_DECAY if self.scale > 0 else 0.0
        std = targets.std(correction=0) + 0.01 * targets.mean().abs() + 1e-12
        scale = ema_decay * self.scale + (1 - ema_decay) * std
        scale_outputs(self.net, self.scale / scale)  # A new scale must not move the predictions.
        self.shift, self.scale = self.shift + mean_error, scale
        return (targets - self.shift) / scale
