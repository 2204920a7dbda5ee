"""Creates the planning solvers for an MDP, with or without discounting."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from cpid.core.errors import UserError
from cpid.tabular.mdp.model import Mdp
from cpid.tabular.planning.auto_gains import AutoGainPidVi
from cpid.tabular.planning.gain_rules import VI_GAINS
from cpid.tabular.planning.pid_vi import PidVi
from cpid.tabular.planning.policy_iteration import PolicyIteration
from cpid.tabular.planning.termination import Solver, Tolerance, run_solver
lazy from cpid.tabular.planning.end_components import EndComponentQuotient
lazy from cpid.tabular.planning.undiscounted import UndiscountedPolicyIteration

MIN_TOLERANCE = Tolerance(1e-300)
"""Runs to the precision limit of float64."""
MAX_ITERATIONS = 1_000_000
_MAX_STATES_FOR_DENSE_SOLVE = 1000


class SolverFactory:
    """Creates solvers of `mdp` at `discount`, and caches the exact solution against which they measure error."""

    def __init__(self, mdp: Mdp, discount: float) -> None:
        self.mdp, self.discount = mdp, discount
        self.quotient = EndComponentQuotient(mdp) if discount == 1 else None

    def make_policy_iteration(
        self, tolerance: Tolerance, with_error: bool = False, threads: int = 1
    ) -> PolicyIteration | UndiscountedPolicyIteration:
        """Return a solver that stops at `tolerance`. `with_error` fills the error column of its metrics."""
        exact_values = self.exact_values if with_error else None
        if self.quotient:
            return UndiscountedPolicyIteration(self.quotient, tolerance, exact_values)
        return PolicyIteration(self.mdp, self.discount, tolerance, exact_values, threads)

    def make_pid_vi(
        self,
        gains: Sequence[float] | None,
        constants: Mapping[str, float],
        tolerance: Tolerance,
        with_error: bool = False,
        threads: int = 1,
    ) -> Solver:
        """Return PID-VI with `gains` (kp, ki, kd), or automatic gains if None, and the gain rule's `constants`."""
        if self.quotient:
            assert isinstance(self.reference_solver, UndiscountedPolicyIteration)
            if self.reference_solver.has_zero_sum_cycle:
                raise UserError(
                    "with discount=1, this MDP has a cycle whose rewards sum to zero, on which value iteration "
                    "may not converge; use policy_iteration"
                )
        pid_vi = PidVi(
            self.quotient.quotient_mdp if self.quotient else self.mdp,
            self.discount,
            gains or VI_GAINS,
            tolerance=tolerance,
            exact_values=self.exact_values if with_error or self.quotient else None,
            exact_error_bound=self.reference_solver.last_row[-1] if self.quotient else math.nan,
            threads=threads,
            **constants,
        )
        return pid_vi if gains else AutoGainPidVi(pid_vi)

    def get_greedy_pairs(self, solver: Solver) -> np.ndarray:
        """Return the greedy policy of `solver`, as (S,) pairs of the original MDP."""
        return self.quotient.to_original_pairs(solver.greedy_pairs) if self.quotient else solver.greedy_pairs

    @cached_property
    def reference_solver(self) -> Solver:
        """Policy iteration, run to the precision limit. Raises a UserError if the values are not finite."""
        solver = self.make_policy_iteration(MIN_TOLERANCE)
        run_solver(solver, MAX_ITERATIONS)
        return solver

    @cached_property
    def exact_values(self) -> np.ndarray:
        """The (S,) optimal values."""
        if self.quotient or self.mdp.state_count > _MAX_STATES_FOR_DENSE_SOLVE:
            return self.reference_solver.values
        # A direct solve under the greedy policy gains two more digits.
        chain = self.mdp.apply_deterministic_policy(self.reference_solver.greedy_pairs)
        system = np.eye(chain.state_count) - self.discount * chain.sparse_transitions.toarray()
        return np.linalg.solve(system, chain.rewards)
