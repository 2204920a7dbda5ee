"""The maths of constrained PPO. An objective is the reward (index 0) or a cost (the indices after it)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cpid.safe_rl.arrays import Array, get_namespace

_MAX_IMPORTANCE_WEIGHT = 2.0


def compute_gae(
    rewards_and_costs: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    episode_boundary: np.ndarray,
    discount: float,
    gae_lambda: float | np.ndarray,
) -> np.ndarray:
    """Return A_t = δ_t + γλ A_{t+1}, with δ_t = r_t + γ V(s_{t+1}) − V(s_t), within each episode.

    The arrays are (time, env, objective) and `episode_boundary` is (time, env). `next_values` is 0 after a terminal
    step, and the value of the final observation after a time limit. `gae_lambda` may differ by objective.
    """
    advantages = rewards_and_costs + discount * next_values - values
    trace_decay = (discount * gae_lambda * ~episode_boundary[..., None]).astype(advantages.dtype)
    for step in reversed(range(len(advantages) - 1)):
        advantages[step] += trace_decay[step] * advantages[step + 1]
    return advantages


def standardize_advantages(advantages: Tensor) -> Tensor:
    """Center every row of (objective, batch), and give the reward's unit variance.

    A cost's keeps its scale, or a batch with almost no cost would have its noise amplified.
    """
    centered = advantages - advantages.mean(dim=1, keepdim=True)
    centered[0] /= centered[0].std(correction=0) + 1e-12
    return centered


def compute_importance_weights(log_ratio: Tensor) -> Tensor:
    """Return π/μ, which makes a batch that the previous policy μ collected represent the current one, π.

    PPO then clips around π (Hilton, Cobbe and Schulman 2022). The cap keeps a rare sample from dominating a batch.
    """
    return log_ratio.exp().clamp(max=_MAX_IMPORTANCE_WEIGHT)


def compute_lagrangian_advantage(advantages: Array, multipliers: Array, cost_gradient_scales: Array) -> Array:
    """Return (A − Σ λ β A_C) / (1 + Σ λ); with u = λ / (1 + λ) that is (1 − u) A − u β A_C."""
    penalty = ((multipliers * cost_gradient_scales)[:, None] * advantages[1:]).sum(0)
    # The division keeps the step size steady while the multiplier grows.
    return (advantages[0] - penalty) / (1 + multipliers.sum())


def _compute_clip_terms(log_ratio: Array, advantage: Array, clip: float) -> tuple[Array, Array]:
    """Return r A and A + ε |A|, whose minimum equals PPO's min(r A, clip(r, 1 − ε, 1 + ε) A)."""
    return get_namespace(log_ratio).exp(log_ratio) * advantage, advantage + clip * abs(advantage)


def compute_clipped_loss(log_ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """Return PPO's loss, −mean min(r A, clip(r, 1 − ε, 1 + ε) A)."""
    surrogate, bound = _compute_clip_terms(log_ratio, advantage, clip)
    return -surrogate.clamp(max=bound).mean()


def differentiate_clipped_loss(log_ratio: Array, advantage: Array, clip: float) -> Array:
    """Return the gradient of `compute_clipped_loss` in `log_ratio`. r A is its own derivative in log r."""
    surrogate, bound = _compute_clip_terms(log_ratio, advantage, clip)
    return surrogate * (surrogate <= bound) / -len(log_ratio)


def differentiate_squared_error(predictions: Array, targets: Array) -> Array:
    """Return the gradient of a critic's loss, mean (prediction − target)², in `predictions`."""
    return (predictions - targets) * (2 / len(targets))


def estimate_kl(log_ratio: Tensor) -> Tensor:
    """Return an estimate of KL(π_k ‖ π) from actions of π_k, which is never negative."""
    return (log_ratio.expm1() - log_ratio).mean()


def compute_critic_metrics(advantages: Tensor, returns: Tensor) -> tuple[list[float], list[float]]:
    """Return each critic's mean squared error on a new batch, and the fraction of the returns' variance it explains."""
    errors, variances = advantages.double(), returns.double().var(dim=1, correction=0)
    explained = torch.where(variances > 0, 1 - errors.var(dim=1, correction=0) / variances, 0.0)
    return errors.square().mean(dim=1).tolist(), explained.tolist()


def compute_gradient_norms(log_probs: Tensor, advantages: Tensor, parameters: Sequence[Tensor]) -> np.ndarray:
    """Return ‖∇ mean(A log π)‖ for each objective: ‖∇J‖, then each ‖∇J_C‖."""
    norms = []
    for advantage in advantages:
        weights = advantage / len(advantage)
        gradients = torch.autograd.grad(log_probs, parameters, weights, retain_graph=True, materialize_grads=True)
        norms.append(torch.cat([gradient.flatten() for gradient in gradients]).double().norm().item())
    return np.array(norms)


def compute_cost_gradient_scales(norms: np.ndarray) -> np.ndarray:
    """Return β = ‖∇J‖ / ‖∇J_C‖ for each cost, or 1 where either gradient is zero and there is no ratio."""
    return np.divide(norms[0], norms[1:], out=np.ones(len(norms) - 1), where=(norms[1:] > 0) & (norms[0] > 0))
