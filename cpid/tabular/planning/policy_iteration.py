"""The default solver: modified policy iteration with accelerated evaluation, and value iteration as a fallback.

Each round makes several passes under the greedy policy and then one full backup, which bounds the error and selects
the next policy. The passes are Gauss–Seidel sweeps while those converge fast, and otherwise the PID steps of
`preconditioned.py`. A direct solve replaces them once they have cost as much as its worst case. Termination depends
only on full backups, so the passes cannot affect correctness.

After a fixed number of backups, value iteration runs alongside with an equal number, and the estimate with the lower
error bound is returned. The total is therefore at most twice value iteration's backups plus a constant.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from cpid.tabular.mdp.csr import update_selected_rows
from cpid.tabular.mdp.model import Mdp
from cpid.tabular.planning import kernels, linear_solver
from cpid.tabular.planning.gain_rules import VI_GAINS
from cpid.tabular.planning.preconditioned import PreconditionedPid
from cpid.tabular.planning.termination import Tolerance, get_status
from cpid.tabular.thread_pool import KernelThreadPool

_BACKUPS_BEFORE_FALLBACK = 48
_SLOW_RATE, _FAST_RATE = 0.9, 0.2
_RATE_WINDOW_SWEEPS = 8
_MAX_GROWTH = 4.0
_DRIFT_GAIN = 0.6
_ROUNDS_BEFORE_IN_PLACE_BACKUPS = 3
_BACKUPS_BEFORE_DIRECT_SOLVE, _PASSES_PER_SOLVE = 200, 20
_STALL_SPAN_FACTOR, _MAX_STALLED_ROUNDS = 16, 8


class _ValueEstimate:
    """An iterate V, its Bellman backup TV, and the resulting error bound.

    With b = TV − V and c = γ / (1 − γ), MacQueen's estimate TV + c (max b + min b) / 2 is within
    c (max b − min b) / 2 of the solution.
    """

    def __init__(self, mdp: Mdp, discount: float, thread_pool: KernelThreadPool) -> None:
        self.mdp, self.discount, self.thread_pool = mdp, discount, thread_pool
        self.iterate, self.backed_up_values, self.last_backup_input, self.action_gaps = (
            np.zeros(mdp.state_count) for _ in range(4)
        )
        self.greedy_pairs = np.zeros(mdp.state_count, dtype=np.uint32)
        self.backups = self.rounding_error = self.offset = 0.0
        self.span = self.error_bound = np.inf

    def initialize_values(self) -> None:
        kernels.compute_initial_backup(
            self.mdp.rewards, self.mdp.pair_offsets, self.backed_up_values, self.greedy_pairs
        )
        self._update_error_bound(float(self.backed_up_values.min()), float(self.backed_up_values.max()), 0.0)

    def compute_backup(self) -> None:
        mdp, discount = self.mdp, self.discount
        change_span, max_abs_value = kernels.copy_and_measure_change(self.iterate, self.last_backup_input)
        max_gap_change = discount * change_span + 4 * (
            self.rounding_error + mdp.relative_rounding_error * max_abs_value
        )
        inputs = (mdp.rows, mdp.rewards, mdp.pair_offsets, discount, self.iterate)
        outputs = (self.backed_up_values, self.greedy_pairs, self.action_gaps)
        results = self.thread_pool.run_chunks(
            kernels.compute_backup, mdp.state_count, *inputs, *outputs, max_gap_change
        )
        lows, highs, visited_counts = zip(*results, strict=True)
        self.backups += sum(visited_counts) / len(mdp.rewards)
        self._update_error_bound(min(lows), max(highs), max_abs_value)

    def _update_error_bound(self, low: float, high: float, max_abs_value: float) -> None:
        horizon = self.discount / (1 - self.discount)
        self.span, self.offset = high - low, horizon * (high + low) / 2
        # Rewards affect the rounding error only through TV, so a huge penalty on a non-greedy action does not.
        self.rounding_error = self.mdp.relative_rounding_error * (max_abs_value + max(high, -low) + abs(self.offset))
        self.error_bound = (
            horizon * self.span / 2 + self.rounding_error / (1 - self.discount) if max_abs_value < np.inf else np.inf
        )

    def take_vi_step(self) -> None:
        self.iterate, self.backed_up_values = self.backed_up_values, self.iterate
        self.compute_backup()

    @property
    def values(self) -> np.ndarray:
        return self.backed_up_values + self.offset

    def state_dict(self) -> dict[str, Any]:
        last_backup = {
            "input": self.last_backup_input,
            "output": self.backed_up_values,
            "greedy_pairs": self.greedy_pairs,
            "action_gaps": self.action_gaps,
            "span": self.span,
            "offset": self.offset,
            "rounding_error": self.rounding_error,
            "error_bound": self.error_bound,
        }
        return {"iterate": self.iterate, "backups": self.backups, "last_backup": last_backup}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state`. Its `last_backup` may be None, and is then recomputed."""
        self.iterate = state["iterate"]
        if saved := state["last_backup"]:
            self.last_backup_input, self.backed_up_values = saved["input"], saved["output"]
            self.greedy_pairs, self.action_gaps = saved["greedy_pairs"], saved["action_gaps"]
            self.span, self.offset = saved["span"], saved["offset"]
            self.rounding_error, self.error_bound = saved["rounding_error"], saved["error_bound"]
        elif state["backups"]:
            self.compute_backup()
        self.backups = state["backups"]


class PolicyIteration:
    """Solves `mdp` at a `discount` below 1. The (S,) `exact_values` give the error column.

    A metrics row has the gains of the last inner PID step.
    """

    def __init__(
        self, mdp: Mdp, discount: float, tolerance: Tolerance, exact_values: np.ndarray | None = None, threads: int = 1
    ) -> None:
        self.mdp, self.discount, self.tolerance, self.exact_values = mdp, discount, tolerance, exact_values
        self.thread_pool = KernelThreadPool(threads, mdp.transitions.size)
        self.is_control = len(mdp.rewards) > mdp.state_count
        self.accelerated, self.fallback = (_ValueEstimate(mdp, discount, self.thread_pool) for _ in range(2))
        self.pid: PreconditionedPid | None = None
        self.chain: Mdp | None = None
        self.chain_pairs = self.accelerated.greedy_pairs
        self.iteration, self.is_slow_mixing, self.slow_rounds, self.stalled_rounds = 0, False, 0, 0
        # Dense transition matrices usually mix so fast that VI steps are the cheapest method.
        self.is_fast_mixing = isinstance(mdp.transitions, np.ndarray)
        self.accelerated.initialize_values()
        self._update_metrics()

    @property
    def best_estimate(self) -> _ValueEstimate:
        return self.accelerated if self.accelerated.error_bound <= self.fallback.error_bound else self.fallback

    @property
    def values(self) -> np.ndarray:
        return self.best_estimate.values

    @property
    def greedy_pairs(self) -> np.ndarray:
        return self.best_estimate.greedy_pairs

    @property
    def backups(self) -> float:
        return self.accelerated.backups + self.fallback.backups

    def _update_metrics(self) -> None:
        estimate = self.best_estimate
        values, offset = estimate.backed_up_values, estimate.offset
        max_abs_value = max(values.max() + offset, -values.min() - offset)
        self.error_threshold = self.tolerance.get_threshold(max_abs_value)
        # Once the residual is within rounding error, more iterations cannot lower the bound.
        at_precision_limit = estimate.span <= estimate.rounding_error or self.stalled_rounds > _MAX_STALLED_ROUNDS
        self.status = get_status(self.tolerance, estimate.error_bound, max_abs_value, at_precision_limit)
        error = np.nan if self.exact_values is None else abs(estimate.values - self.exact_values).max()
        gains = VI_GAINS if self.pid is None else self.pid.gains[:3]
        self.last_row = np.array([self.backups, estimate.span / 2, error, *gains, estimate.error_bound])

    def run_iterations(self, iterations: int) -> np.ndarray:
        """Run one round."""
        estimate, span = self.accelerated, self.accelerated.span
        self.iteration += 1
        if span > estimate.rounding_error and not self.is_fast_mixing:
            self._evaluate_policy()
            estimate.compute_backup()
        else:
            estimate.take_vi_step()
            self.is_fast_mixing &= bool(estimate.span < _FAST_RATE * span)
        fallback_backups = (
            estimate.backups - _BACKUPS_BEFORE_FALLBACK if np.isfinite(estimate.error_bound) else self.backups
        )
        while self.fallback.backups < fallback_backups and not self.best_estimate.error_bound <= self.error_threshold:
            self.fallback.take_vi_step()
        self.stalled_rounds += bool(self.best_estimate.span < _STALL_SPAN_FACTOR * self.best_estimate.rounding_error)
        self._update_metrics()
        return self.last_row[None]

    def _evaluate_policy(self) -> None:
        mdp, estimate = self.mdp, self.accelerated
        required_reduction = (
            max((1 - self.discount) * self.error_threshold, estimate.rounding_error / 2) / estimate.span
        )
        chain = self._update_chain(estimate.greedy_pairs) if self.is_control else mdp
        elapsed_work = (estimate.backups - _BACKUPS_BEFORE_DIRECT_SOLVE) * mdp.transitions.size
        if elapsed_work > 0 and elapsed_work > linear_solver.estimate_factorization_cost(chain):
            system_solver = linear_solver.LinearSystemSolver(chain.sparse_transitions, self.discount)
            estimate.iterate += system_solver.solve(estimate.backed_up_values - estimate.iterate)
            pass_count = _PASSES_PER_SOLVE
        else:
            pass_count = (self._run_pid_steps if self.is_slow_mixing else self._run_sweeps)(chain, required_reduction)
        estimate.backups += pass_count * chain.transitions.size / mdp.transitions.size
        if self.is_control and self.slow_rounds > _ROUNDS_BEFORE_IN_PLACE_BACKUPS:
            # In-place backups propagate an improvement across many states, and a synchronous one only by one.
            kernels.back_up_in_place(mdp.rows, mdp.rewards, mdp.pair_offsets, self.discount, estimate.iterate)
            estimate.backups += 2

    def _update_chain(self, pairs: np.ndarray) -> Mdp:
        """Return the Markov chain of `pairs`. Few actions change in a round, so the previous chain is reused."""
        mdp, chain = self.mdp, self.chain
        if chain and len(mdp.rows[1]) and update_selected_rows(mdp.rows, pairs, self.chain_pairs, chain.rows):
            chain = replace(chain, rewards=mdp.rewards[pairs])
        else:
            chain = mdp.apply_deterministic_policy(pairs)
        self.chain, self.chain_pairs = chain, pairs.copy()
        return chain

    def _run_sweeps(self, chain: Mdp, required_reduction: float) -> int:
        """Run Gauss–Seidel sweeps until V changes little or convergence is slow, and return their number.

        A constant error decays only as γ^k, and sweeps would make it non-uniform. So an integral controller keeps
        the mean of V fixed, and MacQueen's estimate corrects the constant.
        """
        estimate, discount = self.accelerated, self.discount
        # In control the policy may still change, so an approximate evaluation is enough.
        target_change = estimate.span * max(required_reduction, 0.05 if self.is_control else 1e-4)
        values, max_changes = estimate.backed_up_values.copy(), [estimate.span]
        drift = discount * (values.mean() - estimate.iterate.mean())
        while max_changes[-1] > target_change and not self.is_slow_mixing:
            chunk_results = self.thread_pool.run_chunks(
                kernels.run_sweep, chain.state_count, chain.rows, chain.rewards, discount, values, drift
            )
            totals, chunk_max_changes, chunk_values = zip(*chunk_results, strict=True)
            values = np.concatenate(chunk_values) if len(chunk_values) > 1 else values
            drift += _DRIFT_GAIN * sum(totals) / chain.state_count
            max_changes.append(max(chunk_max_changes))
            if len(max_changes) > _RATE_WINDOW_SWEEPS:
                self.is_slow_mixing = (
                    not max_changes[-1] < _SLOW_RATE**_RATE_WINDOW_SWEEPS * max_changes[-1 - _RATE_WINDOW_SWEEPS]
                )
            self.is_slow_mixing |= not max_changes[-1] < _MAX_GROWTH * estimate.span
        estimate.iterate[:] = values if max_changes[-1] < estimate.span else estimate.backed_up_values
        return len(max_changes) - 1

    def _run_pid_steps(self, chain: Mdp, required_reduction: float) -> int:
        values = self.accelerated.iterate
        residual = self.accelerated.backed_up_values - values
        if self.is_control and not self.slow_rounds:
            # From a lower bound, the greedy action leads to the most recently updated state, so values propagate fast.
            values += residual.min() / (1 - self.discount)
            residual -= residual.min()
        self.slow_rounds += 1
        if self.is_control or self.pid is None:
            self.pid = PreconditionedPid(chain, self.discount)
        reduction, window_count = (1e-2, 3) if self.is_control else (1e-4, 4)
        return self.pid.improve_values(values, residual, max(required_reduction, reduction), window_count)

    def state_dict(self) -> dict[str, Any]:
        return {
            "iteration": self.iteration,
            "is_slow_mixing": self.is_slow_mixing,
            "slow_rounds": self.slow_rounds,
            "stalled_rounds": self.stalled_rounds,
            "estimates": [estimate.state_dict() for estimate in (self.accelerated, self.fallback)],
            "pid": self.pid.state_dict() if self.pid else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.iteration, self.is_slow_mixing = state["iteration"], state["is_slow_mixing"]
        self.slow_rounds, self.stalled_rounds = state["slow_rounds"], state["stalled_rounds"]
        for estimate, saved in zip((self.accelerated, self.fallback), state["estimates"], strict=True):
            estimate.load_state_dict(saved)
        if state["pid"]:
            self.pid = PreconditionedPid(self.mdp.apply_deterministic_policy(self.greedy_pairs), self.discount)
            self.pid.load_state_dict(state["pid"])
        self._update_metrics()
