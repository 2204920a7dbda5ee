"""The forward and backward pass of a multilayer perceptron: with torch's operations, and with the CPU kernels.

`parameters` are each layer's weight and bias in turn, and `activation` is "relu", "tanh" or another torch function.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpid.safe_rl.kernels import layers

KERNEL_ACTIVATIONS = "relu", "tanh"
MAX_KERNEL_WEIGHT_SIZE = 256 * 256
"""Beyond this many entries in a weight, BLAS's blocking for the caches is worth more than what the kernels save."""


def apply_torch_layers(inputs: Tensor, parameters: Sequence[Tensor], activation: str) -> Tensor:
    """Return the outputs on any device and in any dtype, with derivatives of any order."""
    # The batch is the last axis, where BLAS computes a narrow layer 5× faster.
    features, activate = inputs.T, getattr(torch, f"{activation}_")
    for index in range(0, len(parameters), 2):
        features = torch.addmm(parameters[index + 1], parameters[index], activate(features) if index else features)
    return features.T


def compute_activations(inputs: np.ndarray, parameters: Sequence[np.ndarray], activation: str) -> list[np.ndarray]:
    """Return the inputs of each layer, and then the outputs. The arguments are C-contiguous and float32."""
    activations, is_relu = [inputs], activation == "relu"
    for index in range(0, len(parameters) - 2, 2):
        activations.append(layers.apply_layer(activations[-1], parameters[index], parameters[index + 1], is_relu))
        if not is_relu:
            np.tanh(activations[-1], out=activations[-1])
    weight, bias = parameters[-2:]
    if len(weight) <= layers.MAX_NARROW_WIDTH:
        return [*activations, layers.apply_narrow_layer(activations[-1], weight, bias)]
    return [*activations, layers.apply_layer(activations[-1], weight, bias, False)]


def backpropagate_gradient(
    gradient: np.ndarray, activations: Sequence[np.ndarray], parameters: Sequence[np.ndarray], activation: str
) -> list[np.ndarray]:
    """Return the gradients of `parameters`, from the outputs' `gradient` and the result of `compute_activations`."""
    gradients: list[np.ndarray] = []
    gradient = np.ascontiguousarray(gradient, np.float32)
    for layer in reversed(range(len(parameters) // 2)):
        inputs = activations[layer]
        gradients[:0] = layers.compute_parameter_gradients(inputs, gradient)
        if layer:
            gradient = layers.compute_input_gradient(inputs, parameters[2 * layer], gradient, activation == "relu")
    return gradients


def backpropagate_to_inputs(
    gradient: np.ndarray,
    activations: Sequence[np.ndarray],
    parameters: Sequence[np.ndarray],
    activation: str,
    start: int,
) -> np.ndarray:
    """Return the gradient of the inputs' columns from `start`, for the arguments of `backpropagate_gradient`."""
    gradient = np.ascontiguousarray(gradient, np.float32)
    for layer in reversed(range(1, len(parameters) // 2)):
        gradient = layers.compute_input_gradient(
            activations[layer], parameters[2 * layer], gradient, activation == "relu"
        )
    weight = np.ascontiguousarray(parameters[0][:, start:].T)
    return layers.apply_narrow_layer(gradient, weight, np.zeros((len(weight), 1), np.float32))


def to_kernel_array(tensor: Tensor) -> np.ndarray | None:
    """Return `tensor` as a C-contiguous array, or None unless it is a float32 matrix that holds values on the CPU."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return None
    try:
        array = tensor.numpy()
    except TypeError, RuntimeError:  # Also for a tensor that tracks gradients, or that a torch.func transform wraps.
        return None
    return np.ascontiguousarray(array) if array.dtype == np.float32 and array.ndim == 2 else None


class ParameterViews:
    """Caches arrays that share memory with parameters, because making them costs as much as a small layer."""

    def __init__(self) -> None:
        self.addresses: list[int] = []
        self.arrays: list[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ParameterViews, ()  # A copy of the network has other memory.

    def get_arrays(self, parameters: Sequence[Tensor]) -> list[np.ndarray] | None:
        """Return the views, each as a matrix, or None if the kernels cannot read the memory of all `parameters`."""
        # `Module.to` and an assignment to `data` replace a parameter's memory.
        if (addresses := [parameter.data_ptr() for parameter in parameters]) != self.addresses:
            matrices = [
                tensor.detach() if tensor.ndim == 2 else tensor.detach().reshape(-1, 1) for tensor in parameters
            ]
            is_contiguous = all(tensor.is_contiguous() for tensor in parameters)
            arrays = [to_kernel_array(matrix) if is_contiguous else None for matrix in matrices]
            self.addresses, self.arrays = addresses, None if any(array is None for array in arrays) else arrays
        return self.arrays


class KernelPass(torch.autograd.Function):
    """The kernels as one node of autograd's graph, whose `activations` are computed already."""

    @staticmethod
    def forward(context: Any, arrays: tuple[list[np.ndarray], list[np.ndarray], str], *tensors: Tensor) -> Tensor:
        """`arrays` are the last arguments of `backpropagate_gradient`, and `tensors` the inputs and parameters."""
        context.save_for_backward(*tensors)
        context.arrays = arrays
        return torch.from_numpy(arrays[0].pop())

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, *parameters = context.saved_tensors
        if not torch.is_grad_enabled() and (gradient := to_kernel_array(output_gradients[0])) is not None:
            return None, None, *map(torch.from_numpy, backpropagate_gradient(gradient, *context.arrays))
        # The gradient is to be differentiated again, or is one of a batch of gradients.
        with torch.enable_grad():
            outputs = apply_torch_layers(inputs, parameters, context.arrays[-1])
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        results = iter(torch.autograd.grad(outputs, trainable, output_gradients, create_graph=torch.is_grad_enabled()))
        return None, None, *(next(results) if parameter.requires_grad else None for parameter in parameters)
