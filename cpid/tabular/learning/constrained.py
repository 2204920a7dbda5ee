"""PID-Lagrangian on a finite MDP, where the gradients are exact and the optimum is known.

Return J and cost J_C are discounted sums from the start distribution. The policy is a softmax of θ, so the
natural gradient of a value is its advantage, and an iteration is

    λ_k = PID(J_C − d),        θ ← θ + η (A − λ_k A_C) / (1 + λ_k).

Cost is normalized by the unconstrained optimum's cost minus the minimum cost. Return is normalized by that range times
the trade-off slope between the optimum and a low-cost policy. One set of gains then suits any scale, and λ* is near 1.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cpid.core.errors import UserError
from cpid.core.run_writer import POLICY_FILE, SOLUTION_FILE, RunWriter
from cpid.tabular import problems
from cpid.tabular.mdp.model import Mdp
from cpid.tabular.planning.constrained_optimum import DeterministicPolicy, solve_constrained_mdp, solve_for_rewards
from cpid.tabular.planning.solver import solve_mdp
from cpid.tabular.settings.constrained import ConstrainedMdpConfig

MAX_PAIRS = 50_000
_ITERATIONS_PER_CALL = 20
# The minimum logit relative to the best action, so that an action's probability can recover when λ changes.
_LOGIT_FLOOR = -20.0
# Recovery takes several steps, since a single one would overshoot the stochastic policy that meets the limit.
_MAX_LOGIT_INCREASE = 2.0
# With η S at most this, where S = −∂J_C/∂λ per unit step, kp = 0.1 corrects the whole error in one iteration.
_MAX_LOOP_GAIN = 0.1
_MAX_STATES_FOR_DENSE_SOLVE = 200
_PERCENT = 100.0
_LIMIT_TOLERANCE = 1e-3


@dataclass(frozen=True)
class ProblemScales:
    """The normalization scales of return and cost, and the cost limit."""

    reward: float
    cost: float
    limit: float


def _compute_values(mdp: Mdp, rewards: np.ndarray, discount: float) -> np.ndarray:
    if len(rewards) == mdp.state_count <= _MAX_STATES_FOR_DENSE_SOLVE:
        return np.linalg.solve(np.eye(mdp.state_count) - discount * mdp.sparse_transitions.toarray(), rewards)
    return solve_mdp(replace(mdp, rewards=rewards), discount, 1e-9 * abs(rewards).max()).values


def compute_scales(settings: ConstrainedMdpConfig) -> ProblemScales:
    """Return the scales for `settings`. Raise a UserError if the MDP has no costs or a limit is infeasible."""
    mdp, discount = problems.build_mdp(settings.env), settings.discount
    if mdp.costs is None:
        raise UserError(
            f"algo={settings.algo.name} needs costs; add a cost column to the file, or try algo=policy_iteration"
        )
    if len(mdp.rewards) > MAX_PAIRS:
        raise UserError(f"the constrained algos take up to {MAX_PAIRS:,} state-action pairs, got {len(mdp.rewards):,}")
    (max_return, min_return), (max_cost, min_cost) = (
        [sign * float(mdp.start_distribution @ _compute_values(mdp, sign * pair_values, discount)) for sign in (1, -1)]
        for pair_values in (mdp.rewards, mdp.costs)
    )
    unconstrained, min_cost_policy = (
        solve_for_rewards(mdp, discount, pair_values) for pair_values in (mdp.rewards, -mdp.costs)
    )
    # The default is halfway between the minimum cost and the unconstrained optimum's, so the constraint is active.
    limit = (min_cost + unconstrained.cost) / 2 if settings.cost_limit is None else settings.cost_limit
    for requested_limit in (limit, *(later_limit for _, later_limit in settings.algo.limit_changes)):
        if requested_limit < min_cost - 1e-9 * (abs(min_cost) + abs(max_cost)):
            raise UserError(
                f"no policy meets a cost_limit of {requested_limit:g}; the smallest achievable cost is {min_cost:.9g}"
            )

    if (
        settings.algo.units == "trade_off"
        and _is_greater(unconstrained.total_return, min_cost_policy.total_return)
        and _is_greater(unconstrained.cost, min_cost)
    ):
        slope = _compute_trade_off_slope(mdp, discount, unconstrained, min_cost_policy, limit)
        return ProblemScales(slope * (unconstrained.cost - min_cost), unconstrained.cost - min_cost, limit)
    return_range, cost_range = (
        high - low if _is_greater(high, low) else abs(high) or 1.0
        for high, low in ((max_return, min_return), (max_cost, min_cost))
    )
    return ProblemScales(return_range, cost_range, limit)


def _compute_trade_off_slope(
    mdp: Mdp, discount: float, unconstrained: DeterministicPolicy, low_cost: DeterministicPolicy, limit: float
) -> float:
    """Return the return lost per unit of cost saved, from the `unconstrained` optimum to a `low_cost` policy.

    The minimum-cost policy may lose much return for a negligible saving, so it is replaced while a better feasible
    vertex exists.
    """
    assert mdp.costs is not None
    while True:
        slope = (unconstrained.total_return - low_cost.total_return) / (unconstrained.cost - low_cost.cost)
        candidate = solve_for_rewards(mdp, discount, mdp.rewards - slope * mdp.costs)
        is_between = _is_greater(candidate.cost, low_cost.cost) and _is_greater(unconstrained.cost, candidate.cost)
        if not (
            is_between and candidate.cost <= limit and _is_greater(unconstrained.total_return, candidate.total_return)
        ):
            return slope
        low_cost = candidate


def _is_greater(high: float, low: float) -> bool:
    return high - low > 1e-7 * (abs(high) + abs(low))


class ConstrainedMdpTrainer:
    """Natural policy gradient with exact advantages, and a multiplier rule for the cost constraint."""

    def __init__(self, settings: ConstrainedMdpConfig, threads: int) -> None:
        self.settings, self.scales = settings, compute_scales(settings)
        self.mdp = mdp = problems.build_mdp(settings.env)
        self.problem = problems.TabularProblem(mdp, mdp)
        self.rewards_and_costs = np.array([mdp.rewards, mdp.costs])
        self.logits, self.iteration = np.zeros(len(mdp.rewards)), 0
        # λ is logged in the MDP's units. The gains map the cost, in percent of its range, to λ / lambda_scale.
        self.lambda_scale = self.scales.reward / self.scales.cost
        self.multiplier = settings.create_constraint(self.scales.limit, self.lambda_scale * _PERCENT / self.scales.cost)

    @property
    def done(self) -> bool:
        return self.iteration >= self.settings.max_iterations

    def run_iteration(self) -> list[dict[str, Any]]:
        return [
            self._take_step() for _ in range(min(_ITERATIONS_PER_CALL, self.settings.max_iterations - self.iteration))
        ]

    def _evaluate_policy(self) -> tuple[np.ndarray, Mdp, np.ndarray]:
        """Return the per-pair policy, its Markov chain, and its (2, S) reward and cost values."""
        mdp, weights = self.mdp, np.exp(self.logits)
        policy = weights / np.add.reduceat(weights, mdp.first_pairs)[mdp.pair_states]
        chain = mdp.apply_stochastic_policy(policy)
        means = np.add.reduceat(policy * self.rewards_and_costs, mdp.first_pairs, axis=1)
        return policy, chain, np.array([_compute_values(chain, mean, self.settings.discount) for mean in means])

    def _take_step(self) -> dict[str, Any]:
        mdp, discount = self.mdp, self.settings.discount
        policy, chain, values = self._evaluate_policy()
        episode_return, cost = (values @ mdp.start_distribution).tolist()
        multiplier = self.multiplier.update(cost, self.iteration) / self.lambda_scale

        advantages = self.rewards_and_costs + discount * (mdp.transitions @ values.T).T - values[:, mdp.pair_states]
        reward_advantage, cost_advantage = advantages / [[self.scales.reward], [self.scales.cost]]
        variances = np.add.reduceat(policy * cost_advantage**2, mdp.first_pairs)
        sensitivity = float(mdp.start_distribution @ _compute_values(chain, variances, discount))
        if self.settings.algo.units == "trade_off":
            # The update divides by 1 + λ. Omitting that from S would slow recovery from a cost far above the limit.
            sensitivity /= 1 + multiplier
        step = min(self.settings.algo.step_size / (1 - discount), _MAX_LOOP_GAIN / max(sensitivity, 1e-300))
        change = step * (reward_advantage - multiplier * cost_advantage) / (1 + multiplier)
        self.logits += np.minimum(change, _MAX_LOGIT_INCREASE if self.settings.algo.units == "trade_off" else np.inf)
        self.logits = np.maximum(
            self.logits - np.maximum.reduceat(self.logits, mdp.first_pairs)[mdp.pair_states], _LOGIT_FLOOR
        )

        self.iteration += 1
        row_header = {"iteration": self.iteration, "steps": self.iteration, "seconds": None}
        return {
            **row_header,
            "return": episode_return,
            "cost": cost,
            **self.multiplier.get_metrics(),
            "step_size": step,
        }

    def compute_results(self, record: RunWriter) -> dict[str, Any]:
        mdp, limit, multiplier = self.mdp, self.multiplier.limit, self.multiplier.value
        optimal_return, optimal_multiplier, optimal_policy = solve_constrained_mdp(mdp, self.settings.discount, limit)
        policy, _, values = self._evaluate_policy()
        problems.write_stochastic_solution(record, mdp, values[0], policy)
        names = np.array(mdp.state_names, object)[mdp.pair_states], np.array(mdp.action_names, object)[mdp.pair_actions]
        rows = zip(*names, policy.tolist(), optimal_policy.round(12).tolist(), strict=True)
        record.write_table(POLICY_FILE, ["state", "action", "probability", "optimal_probability"], rows)

        episode_return, cost = (values @ mdp.start_distribution).tolist()
        cost_tolerance = _LIMIT_TOLERANCE * abs(limit) + 1e-6 * self.scales.cost
        is_met = cost <= limit + cost_tolerance
        message = (
            f"Discounted return {episode_return:.6g} at cost {cost:.6g}, with λ = {multiplier:.4g}. "
            f"The limit of {limit:.6g} is {'met' if is_met else 'NOT met'}, to 0.1%."
            f"{'' if is_met else self.multiplier.describe_cap()}\n"
            f"The optimum is {optimal_return:.6g}, with λ* = {optimal_multiplier:.4g}. "
            f"The policy is stochastic: sample its actions with the probabilities in {SOLUTION_FILE}."
        )
        return {
            "message": message,
            "return": episode_return,
            "return_interval": [episode_return] * 2,
            "cost": cost,
            "cost_interval": [cost] * 2,
            "cost_limit": limit,
            "cost_slack": cost_tolerance,
            "verdict": "met" if is_met else "not met",
            "cost_excess": self.multiplier.excess,
            "lambda": multiplier,
            "optimal_return": optimal_return,
            "optimal_lambda": optimal_multiplier,
            "gap": optimal_return - episode_return,
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "mdp": self.problem.fingerprint,
            "iteration": self.iteration,
            "logits": self.logits,
            "multiplier": self.multiplier.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.problem.check_unchanged(state["mdp"])
        self.iteration, self.logits = state["iteration"], state["logits"]
        self.multiplier.load_state_dict(state["multiplier"])

    def close(self) -> None:
        pass
