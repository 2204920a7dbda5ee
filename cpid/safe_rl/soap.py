"""SOAP (Vyas et al. 2024): Adam, in the basis in which a layer's gradients are uncorrelated.

For a matrix with gradient G, let U and V be the eigenvectors of the averages of G Gᵀ and Gᵀ G. Then

    W ← W − η U Adam(Uᵀ G V) Vᵀ.

A lidar's bins and a robot's joints move together, so Adam alone learns slowly from the ways in which they differ.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from cpid.safe_rl.adam import Adam, ParameterState
from cpid.safe_rl.arrays import Array

_COVARIANCE_INTERVAL, _EIGENBASIS_INTERVAL = 4, 48
# Until the averages have filled, every direction would take a full step at once.
_WARM_UP_STEPS = 50
# The eigenvectors of a larger dimension cost more than they gain.
_MAX_PRECONDITIONED_DIMENSION = 1024


class Soap(Adam):
    """Biases and other non-matrix parameters take Adam's steps, times `bias_rate`."""

    beta2 = 0.99
    moment_keys = "mean", "square"

    def __init__(self, parameters: Iterable[Tensor], momentum: float, bias_rate: float = 1.0) -> None:
        super().__init__(parameters, momentum)
        self.bias_rate = bias_rate

    def _is_rotated(self, parameter: Tensor) -> bool:
        return parameter.ndim == 2 and parameter.shape[1] > 1 and max(parameter.shape) <= _MAX_PRECONDITIONED_DIMENSION

    def _prepare_step(self, state: ParameterState, gradient: Array) -> float:
        warm_up = min(state.step_count / _WARM_UP_STEPS, 1)
        if not state.is_rotated:
            return warm_up * self.bias_rate
        if state.step_count % _COVARIANCE_INTERVAL == 1:
            matrix, ema_decay = torch.as_tensor(gradient).float(), self.beta2**_COVARIANCE_INTERVAL
            state.left_products.addmm_(matrix, matrix.T, beta=ema_decay)
            state.right_products.addmm_(matrix.T, matrix, beta=ema_decay)
        if state.step_count % _EIGENBASIS_INTERVAL == _EIGENBASIS_INTERVAL // 4:
            _update_eigenbasis(state)
        return warm_up


def create_optimizer(name: str, network: nn.Module, momentum: float, bias_rate: float = 1.0) -> Adam:
    """Return the optimizer that `algo.optimiser` names."""
    if name == "soap":
        return Soap(network.parameters(), momentum, bias_rate)
    return Adam(network.parameters(), momentum)


def _update_eigenbasis(state: ParameterState) -> None:
    """Take the latest eigenvectors, and carry Adam's moments over to them."""
    rotations = []
    for basis, products in ((state.left, state.left_products), (state.right, state.right_products)):
        # A non-finite gradient is reported with the networks, after the update.
        eigenvectors = torch.linalg.eigh(products.nan_to_num().double()).eigenvectors.float()
        rotations.append(basis.T @ eigenvectors)
        basis.copy_(eigenvectors)
    left, right = rotations
    state.mean.copy_(left.T @ state.mean @ right)
    state.square.copy_(left.T.square() @ state.square @ right.square())
