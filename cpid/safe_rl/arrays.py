"""Lets one formula run on tensors and on NumPy arrays, whose operations on a minibatch are a few times as fast."""

from types import ModuleType
from typing import Any

import numpy as np
import torch

type Array = Any
"""A tensor or a NumPy array. The arguments of one call are of the same kind."""
type Gradients = dict[torch.Tensor, Array]
"""By parameter. One that the loss does not depend on is absent, or has None."""


def get_namespace(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray) else torch


def convert_like(tensor: torch.Tensor, template: Array) -> Array:
    """Return `tensor` as the same kind of array as `template`."""
    return tensor.numpy(force=True) if isinstance(template, np.ndarray) else tensor


def to_numpy(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)


def select_indices(array: Array, indices: Array, axis: int = 0) -> Array:
    return array.take(indices, axis) if isinstance(array, np.ndarray) else array.index_select(axis, indices)
