"""SAC's twin critics. Each is one network with an output for the reward and for every cost.

They work in standardized units, Q = shift + scale × output, so that learning does not depend on an objective's scale.
A pessimistic value is the twins' minimum for the reward, and their maximum for a cost.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cpid.safe_rl import losses
from cpid.safe_rl.arrays import Array, Gradients, get_namespace
from cpid.safe_rl.networks import Mlp, NetworkFactory, apply_network, differentiate_inputs, scale_outputs

_INITIAL_OUTPUT_SCALE = 0.01


class TwinCritics(nn.Module):
    """They take a Box action after their `input_size` inputs. A Discrete one selects among their outputs."""

    def __init__(
        self, create_network: NetworkFactory, input_size: int, action_size: int, is_discrete: bool, objective_count: int
    ) -> None:
        super().__init__()
        self.input_size, self.is_discrete, self.objective_count = input_size, is_discrete, objective_count
        self.group_count = action_size if is_discrete else 1
        sizes = input_size + action_size * (not is_discrete), self.group_count * objective_count
        self.networks: list[Any] = [create_network(*sizes) for _ in range(2)]
        self.twins = nn.ModuleList(self.networks)
        for network in self.networks:
            scale_outputs(network, _INITIAL_OUTPUT_SCALE)
        self._signs = np.r_[1, [-1] * (objective_count - 1)].astype(np.float32)

    def flatten_parameters(self) -> Tensor:
        """Move the parameters into one vector, and return it. A Polyak average is then one operation."""
        vector = nn.utils.parameters_to_vector(self.parameters()).detach()
        nn.utils.vector_to_parameters(vector, self.parameters())
        return vector

    def _join_inputs(self, inputs: Array, actions: Array) -> Array:
        """A policy's `inputs` may end with an action mask."""
        parts = [inputs[:, : self.input_size], *[actions] * (not self.is_discrete)]
        arrays = get_namespace(inputs)
        return np.ascontiguousarray(np.hstack(parts)) if arrays is np else torch.hstack(parts)

    def predict_values(self, inputs: Array, actions: Array = None) -> Array:
        """Return the pessimistic values of Box `actions` or of all Discrete ones, as (sample, action, objective)."""
        joined, arrays = self._join_inputs(inputs, actions), get_namespace(inputs)
        shape, signs = (len(inputs), -1, self.objective_count), arrays.asarray(self._signs, device=inputs.device)
        first, second = (signs * apply_network(network, joined)[0].reshape(shape) for network in self.networks)
        return signs * arrays.minimum(first, second)

    def compute_objective(self, twin: int, inputs: Array, weights: Array) -> Array:
        """Return one twin's Σ_j w_j Q_j of each Discrete action, as (sample, action)."""
        values, _ = apply_network(self.networks[twin], self._join_inputs(inputs, None))
        return values.reshape(len(inputs), -1, self.objective_count) @ weights

    def differentiate_objective(self, twin: int, inputs: Array, actions: Array, weights: Array) -> Array:
        """Return the gradient of one twin's Σ_j w_j Q_j in the Box `actions`."""
        joined = self._join_inputs(inputs, actions)
        values, backpropagate = differentiate_inputs(self.networks[twin], joined, self.input_size)
        return backpropagate(weights * get_namespace(values).ones_like(values))

    def compute_gradients(self, inputs: Array, actions: Array, targets: Array) -> tuple[Gradients, Array]:
        """Return the gradients of both squared errors, and the twins' mean error, as (sample, objective)."""
        joined, arrays = self._join_inputs(inputs, actions), get_namespace(inputs)
        is_taken = actions == arrays.arange(self.group_count, device=inputs.device) if self.is_discrete else None
        gradients: Gradients = {}
        errors = 0.0
        for network in self.networks:
            values, backpropagate = apply_network(network, joined)
            if is_taken is not None:
                values = values.reshape(len(inputs), -1, self.objective_count)[is_taken]
            gradient = losses.differentiate_squared_error(values, targets)
            if is_taken is not None:
                gradient = (is_taken[:, :, None] * gradient[:, None]).reshape(len(inputs), -1)
            gradients |= backpropagate(gradient)
            errors = errors + (values - targets) / 2
        return gradients, errors

    @torch.no_grad()
    def transform_outputs(self, factors: np.ndarray, offsets: np.ndarray) -> None:
        """Replace each objective's output by `factors` × output + `offsets`."""
        for network in self.networks:
            assert isinstance(network, Mlp)
            weight, bias = network.layer_parameters[-2:]
            factor, offset = (
                bias.new_tensor(np.tile(array, self.group_count))[:, None] for array in (factors, offsets)
            )
            weight.mul_(factor)
            bias.mul_(factor).add_(offset)
