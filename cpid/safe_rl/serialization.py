"""Networks as plain arrays, so that a checkpoint depends on no device and no torch version."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn


def to_arrays(network: nn.Module) -> dict[str, np.ndarray]:
    return {name: tensor.cpu().numpy() for name, tensor in network.state_dict().items()}


def load_arrays(network: nn.Module, arrays: Mapping[str, np.ndarray], strict: bool = True) -> None:
    network.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()}, strict)
