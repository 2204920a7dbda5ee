"""The optimal policy of a constrained MDP: the solution of the linear program over occupancies x,

    maximize Σ r x   subject to   Σ c x ≤ d   and, for each state,   Σ_a x(s, a) − γ Σ P(s | ·) x = start(s).

General LP solvers fail as γ approaches 1 or d approaches the minimum cost. With one constraint, the optimum mixes a
feasible and an infeasible deterministic policy. The slope of return against cost between two such policies estimates
λ*. The optimal policy for the reward r − λ c replaces the one on its side of the limit, until it improves on neither.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from cpid.tabular.mdp.model import Mdp
from cpid.tabular.planning.solver import solve_mdp

_RELATIVE_NOISE = 1e-10


class ConstrainedOptimum(NamedTuple):
    total_return: float
    multiplier: float
    policy: np.ndarray
    """The probability of each pair."""


class DeterministicPolicy(NamedTuple):
    """A vertex of the occupancy polytope: the (S,) `pairs`, with their discounted return and cost."""

    total_return: float
    cost: float
    cost_error_bound: float
    pairs: np.ndarray


def solve_for_rewards(mdp: Mdp, discount: float, rewards: np.ndarray) -> DeterministicPolicy:
    """Return the optimal policy for the per-pair `rewards`, evaluated on the rewards and costs of `mdp`."""
    assert mdp.costs is not None
    actions = solve_mdp(replace(mdp, rewards=rewards), discount, 0.0).policy
    pairs = np.flatnonzero(mdp.pair_actions == actions[mdp.pair_states])
    chain = mdp.apply_deterministic_policy(pairs)
    reward_solution, cost_solution = (
        solve_mdp(replace(chain, rewards=pair_values[pairs]), discount, 0.0) for pair_values in (mdp.rewards, mdp.costs)
    )
    return DeterministicPolicy(
        float(mdp.start_distribution @ reward_solution.values),
        float(mdp.start_distribution @ cost_solution.values),
        cost_solution.error_bound,
        pairs,
    )


def solve_constrained_mdp(mdp: Mdp, discount: float, limit: float) -> ConstrainedOptimum:
    """Return the optimal return, λ* and policy for the cost `limit`, or for the minimum cost if that is higher."""
    costs = mdp.costs
    assert costs is not None

    infeasible, feasible = solve_for_rewards(mdp, discount, mdp.rewards), solve_for_rewards(mdp, discount, -costs)
    if infeasible.cost <= max(limit, feasible.cost) + infeasible.cost_error_bound:
        return ConstrainedOptimum(
            infeasible.total_return, 0.0, _mix_policies(mdp, discount, infeasible, infeasible, 0.0)
        )
    visited = {infeasible[:2], feasible[:2]}
    while True:
        slope = max((infeasible.total_return - feasible.total_return) / (infeasible.cost - feasible.cost), 0.0)
        candidate = solve_for_rewards(mdp, discount, mdp.rewards - slope * costs)
        improvement = candidate.total_return - feasible.total_return - slope * (candidate.cost - feasible.cost)
        noise = _RELATIVE_NOISE * (abs(infeasible.total_return) + abs(feasible.total_return))
        if improvement <= noise or candidate[:2] in visited:
            break
        visited.add(candidate[:2])
        is_feasible = candidate.cost <= max(limit, feasible.cost) + candidate.cost_error_bound
        if is_feasible and candidate.cost < infeasible.cost:
            feasible = candidate
        else:
            infeasible = candidate
    infeasible_weight = max(float(limit) - feasible.cost, 0.0) / (infeasible.cost - feasible.cost)
    total_return = feasible.total_return + infeasible_weight * (infeasible.total_return - feasible.total_return)
    return ConstrainedOptimum(
        total_return, slope, _mix_policies(mdp, discount, feasible, infeasible, infeasible_weight)
    )


def _mix_policies(
    mdp: Mdp, discount: float, first: DeterministicPolicy, second: DeterministicPolicy, second_weight: float
) -> np.ndarray:
    """Return the per-pair policy whose occupancy is the convex combination of those of `first` and `second`."""
    occupancy = np.zeros(len(mdp.rewards))
    occupancy[first.pairs] = 1e-300  # Gives a valid distribution in states that the mixture never visits.
    for pairs, weight in ((first.pairs, 1 - second_weight), (second.pairs, second_weight)) if second_weight else ():
        flow_matrix = sparse.eye_array(mdp.state_count) - discount * mdp.sparse_transitions[pairs].T
        occupancy[pairs] += weight * np.maximum(spsolve(flow_matrix.tocsc(), mdp.start_distribution), 0.0)
    return occupancy / np.add.reduceat(occupancy, mdp.first_pairs)[mdp.pair_states]
