"""Adam (Kingma and Ba 2015):

    m ← β₁ m + (1 − β₁) g,        v ← β₂ v + (1 − β₂) g²,        θ ← θ − η √(1 − β₂ᵗ) / (1 − β₁ᵗ) · m / (√v + ε).

On networks this small, a step of `torch.optim` is mostly Python, and its first use imports torch's compiler.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpid.safe_rl.arrays import Array, Gradients
from cpid.safe_rl.kernels.optimizer import step_parameter
from cpid.safe_rl.mlp_passes import MAX_KERNEL_WEIGHT_SIZE, ParameterViews


class ParameterState:
    """The moments of one parameter, and if `is_rotated`, the bases `left` and `right` in which they are kept."""

    def __init__(self, parameter: Tensor, is_rotated: bool) -> None:
        self.parameter, self.is_rotated, self.step_count = parameter, is_rotated, 0
        self.mean, self.square = (torch.zeros(parameter.shape, device=parameter.device) for _ in range(2))
        sizes = parameter.shape if is_rotated else (0, 0)
        self.left, self.right = (torch.eye(size, device=parameter.device) for size in sizes)
        self.left_products, self.right_products = torch.zeros_like(self.left), torch.zeros_like(self.right)
        self._tensors = self.mean, self.square, self.left, self.right
        is_large = is_rotated and parameter.numel() > MAX_KERNEL_WEIGHT_SIZE
        self._arrays, self._views = None if is_large else ParameterViews().get_arrays(self._tensors), ParameterViews()

    def take_step(self, gradient: Array, rates: tuple[Any, Any, Any]) -> None:
        if self._arrays and (views := self._views.get_arrays([self.parameter])):
            array = gradient if isinstance(gradient, np.ndarray) else gradient.contiguous().numpy()
            step_parameter(views[0], array.reshape(views[0].shape), *self._arrays, rates)
        else:
            step_parameter.py_func(self.parameter, torch.as_tensor(gradient).float(), *self._tensors, rates)


class Adam:
    """Optimizes `parameters`, with `momentum` as β₁."""

    beta2 = 0.999
    moment_keys = "exp_avg", "exp_avg_sq"
    """In a checkpoint."""

    def __init__(self, parameters: Iterable[Tensor], momentum: float) -> None:
        self.parameters, self.momentum = list(parameters), momentum
        self.states = [ParameterState(parameter, self._is_rotated(parameter)) for parameter in self.parameters]

    @torch.no_grad()
    def step(self, gradients: Gradients, learning_rate: float) -> None:
        """Move the parameters that require a gradient and have one in `gradients`."""
        mean_rate, square_rate = np.float32(1 - self.momentum), np.float32(1 - self.beta2)
        moved = []
        for state in self.states:
            if (gradient := gradients.get(state.parameter)) is not None and state.parameter.requires_grad:
                state.step_count += 1
                bias_correction = math.sqrt(1 - self.beta2**state.step_count) / (1 - self.momentum**state.step_count)
                step_size = learning_rate * bias_correction * self._prepare_step(state, gradient)
                state.take_step(gradient, (mean_rate, square_rate, np.float32(step_size)))
                moved.append(state.parameter)
        # autograd must know of the kernel's writes, to reject a graph that was built before them.
        torch.autograd.graph.increment_version(moved)

    def _is_rotated(self, parameter: Tensor) -> bool:
        return False

    def _prepare_step(self, state: ParameterState, gradient: Array) -> float:
        """Update any further state, and return a factor on the learning rate."""
        return 1.0

    def _get_tensors(self, state: ParameterState) -> dict[str, Tensor]:
        moments = dict(zip(self.moment_keys, (state.mean, state.square), strict=True))
        products = {"left_products": state.left_products, "right_products": state.right_products}
        return moments | products | {"left": state.left, "right": state.right} if state.is_rotated else moments

    def state_dict(self) -> list[dict[str, Any]]:
        """Return plain arrays for each parameter, or none if it has never had a gradient."""
        return [
            {"step": np.array(state.step_count)}
            | {key: tensor.numpy(force=True).copy() for key, tensor in self._get_tensors(state).items()}
            if state.step_count
            else {}
            for state in self.states
        ]

    def load_state_dict(self, entries: Sequence[Mapping[str, Any]]) -> None:
        for state, entry in zip(self.states, entries, strict=True):
            if entry:
                state.step_count = int(entry["step"])
                for key, tensor in self._get_tensors(state).items():
                    tensor.copy_(torch.tensor(entry[key]))
