"""SAC's policies, which also give the soft value V = E[Q(s, a)], the entropy, and the gradient of the policy's loss

    L = mean E_{a∼π}[α log π(a|s) − Σ_j w_j Q_j(s, a)].

Box actions are reparameterized, and Discrete actions are summed over. Arrays may be tensors or NumPy's.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, Space

from cpid.core.errors import UserError
from cpid.safe_rl.arrays import Array, convert_like, get_namespace
from cpid.safe_rl.networks import NetworkFactory
from cpid.safe_rl.off_policy.critics import TwinCritics
from cpid.safe_rl.policy import CategoricalPolicy, Policy

# log σ = center + half_range × tanh(output + offset), so the initial policy is nearly uniform.
_LOG_STD_CENTER, _LOG_STD_HALF_RANGE, _LOG_STD_OFFSET = -2.0, 3.0, 0.7
_MAX_INVERTIBLE_ACTION = 1 - 1e-6


class SquashedGaussianPolicy(Policy):
    """a = tanh(u), with u = μ + σ ε. Its outputs give μ and then σ."""

    def split_outputs(self, outputs: Array) -> tuple[Array, Array]:
        """Return μ and log σ."""
        size, tanh = outputs.shape[1] // 2, get_namespace(outputs).tanh
        return outputs[:, :size], _LOG_STD_CENTER + _LOG_STD_HALF_RANGE * tanh(outputs[:, size:] + _LOG_STD_OFFSET)

    def compute_modes(self, outputs: Array) -> Array:
        return get_namespace(outputs).tanh(self.split_outputs(outputs)[0])

    def select_actions(self, outputs: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        if rng is None:
            return self.compute_modes(outputs)
        mean, log_std = self.split_outputs(outputs)
        return np.tanh(mean + np.exp(log_std) * rng.standard_normal(mean.shape, np.float32))

    def compute_log_probs(self, outputs: Array, actions: Array) -> Array:
        (mean, log_std), arrays = self.split_outputs(outputs), get_namespace(outputs)
        unsquashed = arrays.arctanh(actions.clip(-_MAX_INVERTIBLE_ACTION, _MAX_INVERTIBLE_ACTION))
        return _compute_log_density(unsquashed, (unsquashed - mean) * arrays.exp(-log_std), log_std)

    def _sample_actions(self, outputs: Array, rng: np.random.Generator) -> tuple[Array, Array, Array, Array]:
        """Return a, log π(a|s), σ ε and log σ."""
        (mean, log_std), arrays = self.split_outputs(outputs), get_namespace(outputs)
        noise = arrays.asarray(rng.standard_normal(mean.shape[::-1], np.float32).T, device=outputs.device)
        deviations = arrays.exp(log_std) * noise
        unsquashed = mean + deviations
        return arrays.tanh(unsquashed), _compute_log_density(unsquashed, noise, log_std), deviations, log_std

    def estimate_values(
        self, outputs: Array, inputs: Array, critics: TwinCritics, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return each objective's V in the critics' units, as (sample, objective), and the entropy, as (sample,)."""
        actions, log_probs, _, _ = self._sample_actions(outputs, rng)
        return critics.predict_values(inputs, actions)[:, 0], -log_probs

    def differentiate_loss(
        self, outputs: Array, inputs: Array, critics: TwinCritics, twin: int, weights: Array, alpha: float, rng: Any
    ) -> tuple[Array, float]:
        """Return the gradient of L in `outputs`, and the mean entropy. `weights` are w, in the critics' units."""
        actions, log_probs, deviations, log_std = self._sample_actions(outputs, rng)
        action_gradient = critics.differentiate_objective(twin, inputs, actions, weights)
        # The tanh correction adds 2a to the derivative of log π in u.
        mean_gradient = 2 * alpha * actions - action_gradient * (1 - actions * actions)
        log_std_slope = _LOG_STD_HALF_RANGE - (log_std - _LOG_STD_CENTER) ** 2 / _LOG_STD_HALF_RANGE
        gradients = [mean_gradient, (mean_gradient * deviations - alpha) * log_std_slope]
        return get_namespace(outputs).concatenate(gradients, 1) / len(outputs), -float(log_probs.mean())

    def compute_entropy_error(self, entropy: float, target: float, inputs: Array, action_size: int) -> float:
        """Return how far `entropy` is below `target`, which is for each dimension."""
        return target - entropy / action_size


def _compute_log_density(unsquashed: Array, noise: Array, log_std: Array) -> Array:
    """Return log N(u; μ, σ) − log(1 − tanh² u), in a form that does not round the second term to infinity."""
    arrays, magnitudes = get_namespace(noise), abs(unsquashed)
    log_slopes = 2 * (math.log(2) - magnitudes - arrays.log1p(arrays.exp(-2 * magnitudes)))
    return (-0.5 * noise * noise - log_std - 0.5 * math.log(2 * math.pi) - log_slopes).sum(1)


class SoftCategoricalPolicy(CategoricalPolicy):
    """Its critics have outputs for every action. Its methods are those of `SquashedGaussianPolicy`."""

    def _compute_distribution(self, outputs: Array) -> tuple[Array, Array]:
        """Return π and log π, which is 0 for an excluded action."""
        log_probs = convert_like(torch.as_tensor(outputs).log_softmax(1), outputs)
        probabilities = get_namespace(outputs).exp(log_probs)
        return probabilities, log_probs * (probabilities > 0)

    def estimate_values(
        self, outputs: Array, inputs: Array, critics: TwinCritics, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        probabilities, log_probs = self._compute_distribution(outputs)
        return (probabilities[:, None] @ critics.predict_values(inputs))[:, 0], -(probabilities * log_probs).sum(1)

    def differentiate_loss(
        self, outputs: Array, inputs: Array, critics: TwinCritics, twin: int, weights: Array, alpha: float, rng: Any
    ) -> tuple[Array, float]:
        probabilities, log_probs = self._compute_distribution(outputs)
        # L's own gradient vanishes at an improbable action, so the policy could not follow λ there. The cross-entropy
        # to L's minimum has the same optimum.
        best_logits = self.apply_masks(critics.compute_objective(twin, inputs, weights) / alpha, inputs)
        gradient = probabilities - self._compute_distribution(best_logits)[0]
        return gradient / len(outputs), -float((probabilities * log_probs).sum()) / len(outputs)

    def compute_entropy_error(self, entropy: float, target: float, inputs: Array, action_size: int) -> float:
        """The target is e^`target` times the entropy of a uniform choice among the allowed actions."""
        if self.mask_size:
            max_entropy = float(get_namespace(inputs).log(inputs[:, -self.mask_size :].sum(1)).mean())
        else:
            max_entropy = math.log(action_size)
        return math.exp(target) - entropy / max_entropy if max_entropy else 0.0


type SacPolicy = SquashedGaussianPolicy | SoftCategoricalPolicy


def create_sac_policy(create_network: NetworkFactory, input_size: int, space: Space, mask_size: int) -> SacPolicy:
    """Return the policy for the flat action `space`."""
    if isinstance(space, Discrete):
        return SoftCategoricalPolicy(create_network(input_size, int(space.n)), mask_size)
    if not isinstance(space, Box):
        raise UserError(f"SAC needs Box or Discrete actions, not {space}; try algo=pid_lagrangian")
    return SquashedGaussianPolicy(create_network(input_size, 2 * space.low.size))
