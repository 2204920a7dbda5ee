"""Policy iteration for discount 1, on the quotient MDP of `end_components.py`.

It starts from a proper policy, evaluates each policy exactly, and switches only to strictly better actions. The new
policy is also proper, unless the MDP has a positive-reward cycle.

With N the maximum expected number of steps to termination, values with Bellman residual b are within N ‖b‖ of the
policy's. That is the error bound, and no single change of action gains more than ‖b‖ per visit.
"""

from typing import Any

import numpy as np

from cpid.core.errors import UserError
from cpid.tabular.mdp.model import Mdp
from cpid.tabular.planning import kernels, linear_solver
from cpid.tabular.planning.end_components import NO_PAIR, EndComponentQuotient, find_end_components, find_progress_pairs
from cpid.tabular.planning.gain_rules import VI_GAINS
from cpid.tabular.planning.termination import RUNNING, Tolerance, get_status

_MAX_STATES_FOR_DIRECT_SOLVE = 2000
_MAX_IMPROVEMENT_SWEEPS = 4
_RELATIVE_NOISE = 1e-12


class UndiscountedPolicyIteration:
    """Solves `quotient`. The (S,) `exact_values` give the error column. `backups` excludes the linear solves."""

    def __init__(
        self, quotient: EndComponentQuotient, tolerance: Tolerance, exact_values: np.ndarray | None = None
    ) -> None:
        self.mdp, self.tolerance, self.exact_values = quotient.quotient_mdp, tolerance, exact_values
        self.is_terminal_pair = np.diff(self.mdp.rows[0]) == 0
        self.greedy_pairs, self.values = quotient.find_proper_policy(), np.zeros(self.mdp.state_count)
        self.iteration, self.backups, self.has_zero_sum_cycle = 0, 0.0, False
        self.iterative = self.mdp.state_count > _MAX_STATES_FOR_DIRECT_SOLVE
        self.status, self.last_row = RUNNING, np.array([0.0, np.nan, self._compute_error(), *VI_GAINS, np.inf])

    def _compute_error(self) -> float:
        return np.nan if self.exact_values is None else abs(self.values - self.exact_values).max()

    def run_iterations(self, iterations: int) -> np.ndarray:
        """Evaluate the policy, and improve it."""
        mdp, chain = self.mdp, self.mdp.apply_deterministic_policy(self.greedy_pairs)
        system_solver = linear_solver.LinearSystemSolver(chain.sparse_transitions, 1.0, self.iterative)
        self.values = system_solver.solve(chain.rewards)
        self.values += system_solver.solve(chain.compute_action_values(self.values, 1.0) - self.values)
        self.iteration, self.iterative = self.iteration + 1, system_solver.iterative

        residuals = mdp.compute_action_values(self.values, 1.0) - self.values[mdp.pair_states]
        max_abs_value, evaluation_residual = abs(self.values).max(), abs(residuals[self.greedy_pairs]).max()
        rounding_error = 2 * mdp.relative_rounding_error * max_abs_value
        residual = max(residuals.max(), evaluation_residual)
        self.backups += 1
        improved_pairs = self._improve_policy(margin=2 * (evaluation_residual + rounding_error))
        is_stable, self.greedy_pairs = np.array_equal(improved_pairs, self.greedy_pairs), improved_pairs
        bound = np.inf
        if is_stable:
            self._check_zero_sum_cycles(
                residuals >= -_RELATIVE_NOISE * max_abs_value - evaluation_residual, _RELATIVE_NOISE * max_abs_value
            )
            bound = (residual + rounding_error) * system_solver.solve(np.ones(mdp.state_count)).max()
        self.status = get_status(self.tolerance, bound, max_abs_value, is_stable)
        self.last_row = np.array([self.backups, residual, self._compute_error(), *VI_GAINS, bound])
        return self.last_row[None]

    def _improve_policy(self, margin: float) -> np.ndarray:
        mdp, pairs, values = self.mdp, self.greedy_pairs.copy(), self.values.copy()
        for _ in range(_MAX_IMPROVEMENT_SWEEPS):
            self.backups += 2
            if not kernels.improve_in_place(mdp.rows, mdp.rewards, mdp.pair_offsets, values, pairs, margin):
                break
        while True:
            is_selected = np.isin(np.arange(len(mdp.rewards)), pairs)
            is_terminal = self.is_terminal_pair[pairs]
            if (is_terminal | (find_progress_pairs(mdp, is_selected, is_terminal) != NO_PAIR)).all():
                return pairs
            is_on_cycle, labels = find_end_components(mdp, is_selected)
            states = mdp.pair_states[is_on_cycle]
            _check_positive_cycles(mdp, pairs[states], labels[states])
            # These cycles have zero reward, so they appeared better only through rounding error.
            pairs[states] = self.greedy_pairs[states]

    def _check_zero_sum_cycles(self, is_tied: np.ndarray, noise: float) -> None:
        """Reject a cycle with rewards such as +1, −1, … if one of its partial sums exceeds the value of terminating."""
        is_on_cycle = find_end_components(self.mdp, is_tied)[0]
        self.has_zero_sum_cycle = bool(is_on_cycle.any())
        if (is_ill_defined := is_on_cycle & (self.values[self.mdp.pair_states] < -noise)).any():
            pair = self.mdp.describe_pair(int(np.argmax(is_ill_defined)))
            raise UserError(
                f"with discount=1, {pair} is on a cycle whose rewards sum to zero, so its return does not converge; "
                "use a discount below 1"
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "greedy_pairs": self.greedy_pairs,
            "values": self.values,
            "iteration": self.iteration,
            "backups": self.backups,
            "iterative": self.iterative,
            "status": self.status,
            "last_row": self.last_row,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.greedy_pairs, self.values, self.iterative = state["greedy_pairs"], state["values"], state["iterative"]
        self.iteration, self.backups = state["iteration"], state["backups"]
        self.status, self.last_row = state["status"], state["last_row"]


def _check_positive_cycles(mdp: Mdp, pairs: np.ndarray, labels: np.ndarray) -> None:
    """Raise a UserError if one of the recurrent classes that `pairs` and `labels` define has a positive reward."""
    states, rewards = mdp.pair_states[pairs], mdp.rewards[pairs]
    first_indices = np.unique(labels, return_index=True)[1]
    cycle_transitions = mdp.sparse_transitions[pairs][:, states]
    # Terminate on return to the cycle's first state.
    cycle_transitions.data[np.isin(cycle_transitions.indices, first_indices)] = 0.0
    system_solver = linear_solver.LinearSystemSolver(cycle_transitions, 1.0, len(states) > _MAX_STATES_FOR_DIRECT_SOLVE)
    if (is_positive := system_solver.solve(rewards - _RELATIVE_NOISE * abs(rewards))[first_indices] > 0).any():
        state = mdp.state_names[states[first_indices[np.argmax(is_positive)]]]
        raise UserError(
            f"with discount=1, the value of state {state} is unbounded: "
            "it is on a positive-reward cycle. Remove the cycle's reward, or use a discount below 1"
        )
