"""The forward and backward pass of a dense layer, on C-contiguous float32 matrices with a row for each sample."""

from functools import partial

import numpy as np

from cpid.core.jit import kernel
from cpid.safe_rl.kernels.products import LEFT, NEITHER, RIGHT, multiply_matrices

MAX_NARROW_WIDTH = 24
"""A result with no more columns than this would leave most vector lanes of `multiply_matrices` unused."""


@kernel
def apply_layer(inputs: np.ndarray, weight: np.ndarray, bias: np.ndarray, applies_relu: bool) -> np.ndarray:
    """Return `inputs` @ `weight`ᵀ + `bias`ᵀ, after a ReLU if `applies_relu`. `bias` is a column."""
    return multiply_matrices(inputs, weight, RIGHT, bias, inputs[:0], 0.0 if applies_relu else -np.inf)


@partial(kernel, fastmath={"reassoc", "contract"})
def apply_narrow_layer(inputs: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Return the same without a ReLU, by dot products, and in column-major order."""
    if inputs.shape[1] != weight.shape[1] or len(bias) != len(weight):
        raise ValueError("the shapes of a layer's inputs, weight and bias do not match")
    outputs = np.empty((len(weight), len(inputs)), np.float32)
    for sample in range(len(inputs)):
        for unit in range(len(weight)):
            total = bias[unit, 0]
            for feature in range(inputs.shape[1]):
                total += inputs[sample, feature] * weight[unit, feature]
            outputs[unit, sample] = total
    return outputs.T


@kernel
def compute_parameter_gradients(inputs: np.ndarray, output_gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradients of the weight and of the bias."""
    omitted, is_narrow = inputs[:0], inputs.shape[1] <= MAX_NARROW_WIDTH
    left, right = (inputs, output_gradient) if is_narrow else (output_gradient, inputs)
    product = multiply_matrices(left, right, LEFT, omitted, omitted, -np.inf)
    totals = np.zeros(output_gradient.shape[1], np.float32)
    for sample in range(len(output_gradient)):
        for unit in range(len(totals)):
            totals[unit] += output_gradient[sample, unit]
    return product.T.copy() if is_narrow else product, totals.reshape(-1, 1)


@kernel
def compute_input_gradient(
    inputs: np.ndarray, weight: np.ndarray, output_gradient: np.ndarray, is_relu: bool
) -> np.ndarray:
    """Return the gradient of the values before the activation that gave `inputs`: a ReLU, or else tanh."""
    omitted = inputs[:0]
    gradient = multiply_matrices(output_gradient, weight, NEITHER, omitted, inputs if is_relu else omitted, -np.inf)
    for sample in range(0 if is_relu else len(inputs)):
        for feature in range(inputs.shape[1]):
            gradient[sample, feature] *= np.float32(1) - inputs[sample, feature] ** 2
    return gradient
