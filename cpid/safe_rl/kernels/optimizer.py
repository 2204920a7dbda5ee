"""One parameter's step of Adam or SOAP. numba compiles it for NumPy arrays, and its `py_func` runs on tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import overload

from cpid.core.jit import kernel
from cpid.safe_rl.kernels.products import LEFT, NEITHER, RIGHT, multiply_matrices

_EPSILON = np.float32(1e-8)


@kernel
def step_parameter(
    parameter: Any, gradient: Any, mean: Any, square: Any, left: Any, right: Any, rates: tuple[Any, Any, Any]
) -> None:
    """Update the moments and `parameter` in place, in the basis of `left` and `right` unless they are empty.

    `rates` are 1 − β₁, 1 − β₂ and the step size.
    """
    mean_rate, square_rate, step_size = rates
    if len(left):
        gradient = _multiply(_multiply(left, gradient, LEFT), right, NEITHER)
    # numba vectorizes expressions in one dimension.
    values, means, squares = gradient.reshape(-1), mean.reshape(-1), square.reshape(-1)
    means += mean_rate * (values - means)
    squares += square_rate * (values * values - squares)
    step = (step_size * means / (_sqrt(squares) + _EPSILON)).reshape(parameter.shape)
    if len(left):
        step = _multiply(_multiply(left, step, NEITHER), right, RIGHT)
    parameter -= step


def _multiply(left: Any, right: Any, transposed: np.int64) -> Any:
    return (left.T if transposed == LEFT else left) @ (right.T if transposed == RIGHT else right)


def _sqrt(values: Any) -> Any:
    return values.sqrt()


@overload(_multiply, strict=False)
def _compile_multiply(left: Any, right: Any, transposed: Any) -> Callable[..., Any]:
    return lambda left, right, transposed: multiply_matrices(left, right, transposed, left[:0], left[:0], -np.inf)


@overload(_sqrt, strict=False)
def _compile_sqrt(values: Any) -> Callable[..., Any]:
    return lambda values: np.sqrt(values)
