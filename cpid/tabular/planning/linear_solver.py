"""Exact policy evaluation, for problems on which sweeps converge too slowly."""

import numpy as np
from scipy import sparse
lazy from scipy.sparse import linalg

from cpid.tabular.mdp.model import Mdp

_CUBED_STATES_PER_ENTRY = 30
_MAX_KRYLOV_ITERATIONS = 150


def estimate_factorization_cost(chain: Mdp) -> float:
    """Return the worst-case time to factorize I − γP for `chain`, in units of a sweep's time per entry.

    In the worst case the factors are dense among all states that have several next states.
    """
    return float(np.count_nonzero(np.diff(chain.rows[0]) > 1)) ** 3 / _CUBED_STATES_PER_ENTRY


class LinearSystemSolver:
    """Solves (I − γP) x = b by sparse LU. If `iterative`, it tries BiCGStab first: fast-mixing chains have dense LU."""

    def __init__(self, transitions: sparse.csr_array, discount: float, iterative: bool = False) -> None:
        self.system = sparse.eye_array(transitions.shape[0], format="csr") - discount * transitions
        self.iterative, self.factors = iterative, None

    def solve(self, right_hand_side: np.ndarray) -> np.ndarray:
        scale = abs(right_hand_side).max() or 1.0  # BiCGStab's breakdown thresholds are absolute.
        if self.iterative:
            with np.errstate(all="ignore"):
                solution = linalg.bicgstab(
                    self.system, right_hand_side / scale, rtol=1e-10, maxiter=_MAX_KRYLOV_ITERATIONS
                )[0]
            if abs(self.system @ solution - right_hand_side / scale).max() < 1e-6:
                return scale * solution
            self.iterative = False
        # The matrix is diagonally dominant, so it needs no pivoting. Its transpose is CSC, which SuperLU requires.
        factors = self.factors or linalg.splu(self.system.T, diag_pivot_thresh=0.0)
        self.factors = factors
        return factors.solve(right_hand_side, "T")
