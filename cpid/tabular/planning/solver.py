"""`cpid.solve`: planning on an MDP that is given as arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
lazy import pandas as pd

from cpid.core.errors import UserError, suggest_name
from cpid.core.resources import get_core_count
from cpid.tabular.mdp.arrays import make_mdp_from_arrays
from cpid.tabular.mdp.model import Mdp, to_float_array
from cpid.tabular.mdp.policies import apply_policy
from cpid.tabular.planning import gain_rules, termination
from cpid.tabular.planning.gain_rules import GainRule
from cpid.tabular.planning.solver_factory import MAX_ITERATIONS, MIN_TOLERANCE, SolverFactory

_METHODS = ("policy_iteration", "vi", "pid_vi")


@dataclass(frozen=True)
class MdpSolution:
    """The result of `cpid.solve`."""

    values: np.ndarray
    """The (S,) state values."""
    policy: np.ndarray
    """The (S,) greedy actions, or the evaluated policy as (S,) actions or (S, A) probabilities."""
    backups: int
    """Passes over the transitions. A partial pass counts as a fraction."""
    error_bound: float
    """An upper bound on the sup-norm error of `values`, including rounding error."""
    converged: bool
    """Whether `error_bound` is within the tolerance."""
    _metrics: np.ndarray = field(repr=False)

    @cached_property
    def history(self) -> pd.DataFrame:
        """A row for the starting values and one for each iteration, as in a run's `metrics.csv`."""
        table = pd.DataFrame(self._metrics, columns=list(termination.COLUMNS)).drop(columns="error")
        return table.rename_axis("iteration").reset_index()


def solve(
    transitions: Any,
    rewards: Any,
    discount: float,
    *,
    method: str = "policy_iteration",
    gains: Sequence[float] | str | None = None,
    actions_first: bool | None = None,
    policy: Any = None,
    tolerance: float | None = None,
    max_iterations: int = MAX_ITERATIONS,
    threads: int | None = None,
) -> MdpSolution:
    """Return the optimal values and policy of a finite MDP, or the values of `policy`.

    Args:
        transitions: An (S, A, S) or (A, S, S) array, a list of one (S, S) matrix for each action, or a sparse (S·A, S)
            matrix whose row is s·A + a.
        rewards: An array of shape (S, A) or (S,), or shaped like `transitions`. −inf marks an unavailable action.
        discount: γ, from 0 to 1.
        method: "policy_iteration", "vi" or "pid_vi".
        gains: For "pid_vi": (kp, ki, kd), "auto" (the default), "adaptive" or "reversible".
        actions_first: Whether the arrays are (A, S, S), or a sparse matrix's row is a·S + s. It is required if S = A
            and the two layouts describe different valid MDPs.
        policy: The policy to evaluate: an action, "uniform", (S,) actions or (S, A) probabilities.
        tolerance: The error at which to stop, where 0 means float64 precision. The default is 1e-6, times the largest
            absolute value if that is below 1.
        max_iterations: The iteration limit.
        threads: The number of threads for large problems. The default is all cores.

    Returns:
        An `MdpSolution`, with `values`, `policy`, `backups`, `error_bound`, `converged` and `history`.

    Raises:
        ValueError: If an argument is invalid.
    """
    if not (isinstance(discount, Real) and 0 <= float(discount) <= 1):
        raise UserError(f"discount must be a number from 0 to 1, got {discount}")
    if not (tolerance is None or (isinstance(tolerance, Real) and tolerance >= 0)):
        raise UserError(f"tolerance must be at least 0, got {tolerance}")
    if not (isinstance(max_iterations, Integral | float) and max_iterations >= 1):
        raise UserError(f"max_iterations must be at least 1, got {max_iterations}")
    if method not in _METHODS:
        raise UserError(
            f"method must be one of {', '.join(_METHODS)}; got {method}{suggest_name(str(method), _METHODS)}"
        )
    if gains is not None and method != "pid_vi":
        raise UserError(f'method="{method}" has no gains; try method="pid_vi"')
    initial_gains, constants = _resolve_gains(gain_rules.VI_GAINS if method == "vi" else gains, float(discount))

    mdp = make_mdp_from_arrays(transitions, rewards, actions_first=actions_first, allow_dense=True)
    if policy is not None:
        mdp, policy = apply_policy(mdp, policy)
    factory, threads = SolverFactory(mdp, float(discount)), threads or get_core_count()
    termination_tolerance = MIN_TOLERANCE if tolerance == 0 else termination.make_tolerance(tolerance)
    solver: termination.Solver
    if method == "policy_iteration":
        solver = factory.make_policy_iteration(termination_tolerance, threads=threads)
    else:
        solver = factory.make_pid_vi(initial_gains, constants, termination_tolerance, threads=threads)
    return _run_to_solution(factory, solver, int(min(max_iterations, 2**62)), policy)


def solve_mdp(mdp: Mdp, discount: float, tolerance: float) -> MdpSolution:
    """Solve `mdp` by policy iteration to the absolute `tolerance`, where 0 means float64 precision."""
    factory = SolverFactory(mdp, discount)
    solver = factory.make_policy_iteration(termination.Tolerance(tolerance) if tolerance else MIN_TOLERANCE)
    return _run_to_solution(factory, solver, MAX_ITERATIONS)


def _resolve_gains(gains: Any, discount: float) -> tuple[Sequence[float] | None, dict[str, float]]:
    """Return the initial gains, or None under `auto`, and the gain rule's constants."""
    if gains is None or isinstance(gains, str):
        if gains is not None and gains not in GainRule:
            raise UserError(f"gains must be (kp, ki, kd) or one of {', '.join(GainRule)}; got {gains}")
        rule = GainRule(gains or GainRule.AUTO)
        initial_gains = None if rule is GainRule.AUTO else gain_rules.get_initial_gains(rule, discount)
        return initial_gains, gain_rules.RULE_CONSTANTS[rule]
    gain_array = to_float_array(gains, "gains")
    if gain_array.shape != (3,) or not (abs(gain_array) <= gain_rules.MAX_GAIN).all():
        raise UserError(f"gains must be three numbers (kp, ki, kd), each at most {gain_rules.MAX_GAIN:g}; got {gains}")
    return gain_array.tolist(), gain_rules.RULE_CONSTANTS[GainRule.FIXED]


def _run_to_solution(
    factory: SolverFactory, solver: termination.Solver, max_iterations: int, policy: np.ndarray | None = None
) -> MdpSolution:
    metrics = termination.run_solver(solver, max_iterations)
    return MdpSolution(
        solver.values,
        factory.mdp.pair_actions[factory.get_greedy_pairs(solver)] if policy is None else policy,
        math.ceil(metrics[-1, 0]),
        float(metrics[-1, -1]),
        solver.status == termination.CONVERGED,
        metrics,
    )
