"""The error dynamics of PID-VI with fixed gains, in policy evaluation.

Each eigenvalue λ of P, with m = 1 − γλ, gives the error three modes, which grow by the roots s of

    s³ − [1 + β + kd − (kp + α ki) m] s² + [kd + β (1 + kd) − β kp m] s − β kd = 0.

The largest |s|, the spectral radius, is the asymptotic convergence rate of the error.
"""

import math
from collections.abc import Sequence

import numpy as np

from cpid.tabular.mdp.model import Mdp
from cpid.tabular.planning.gain_rules import DEFAULT_ALPHA, DEFAULT_BETA

_MAX_STATES = 500


def compute_eigenvalues(chain: Mdp) -> np.ndarray | None:
    """Return the eigenvalues of `chain`'s P, or None if it is so large that they would cost more than the run."""
    return np.linalg.eigvals(chain.sparse_transitions.toarray()) if chain.state_count <= _MAX_STATES else None


def compute_roots(
    eigenvalues: np.ndarray,
    discount: float,
    gains: Sequence[float],
    alpha: float = DEFAULT_ALPHA,
    beta: float = DEFAULT_BETA,
) -> np.ndarray:
    """Return the (S, 3) roots for the (S,) `eigenvalues` of P. If ki = 0, the integrator's root is given as 0."""
    kp, ki, kd = gains
    beta = beta if ki else 0.0  # The integrator then has no effect on V.
    m = 1 - discount * np.asarray(eigenvalues, dtype=complex)
    companion = np.zeros((len(m), 3, 3), dtype=complex)
    companion[:, 0, 0] = 1 + beta + kd - (kp + alpha * ki) * m
    companion[:, 0, 1] = -(kd + beta * (1 + kd) - beta * kp * m)
    companion[:, 0, 2] = beta * kd
    companion[:, 1, 0] = companion[:, 2, 1] = 1
    return np.linalg.eigvals(companion)


def compute_spectral_radius(
    eigenvalues: np.ndarray,
    discount: float,
    gains: Sequence[float],
    alpha: float = DEFAULT_ALPHA,
    beta: float = DEFAULT_BETA,
) -> float:
    """Return the largest modulus of `compute_roots` for the same arguments."""
    return float(abs(compute_roots(eigenvalues, discount, gains, alpha, beta)).max())


def estimate_convergence_rate(residuals: np.ndarray) -> float | None:
    """Return the factor per iteration, fitted to the second half of the `residuals` that are above rounding noise."""
    is_noise = residuals <= 1e-11 * residuals[0]
    informative = residuals[: np.argmax(is_noise)] if is_noise.any() else residuals
    log_residuals = np.log(informative[len(informative) // 2 :])
    if len(log_residuals) < 3 or not np.isfinite(log_residuals).all():
        return None
    return math.exp(np.polyfit(np.arange(len(log_residuals)), log_residuals, 1)[0])
