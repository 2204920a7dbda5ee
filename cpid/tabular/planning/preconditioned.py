"""PID steps with least-squares gains, for evaluating a policy that mixes slowly.

A sweep propagates values by one transition, whatever the gains. So these steps act on A = I − γP preconditioned
by its incomplete factorization (D − L) D⁻¹ (D − U), where L and U are the parts of γP below and above the
diagonal. One pass propagates values along any path of increasing or decreasing state indices, and is exact
on a path graph. With L and U divided by D, the unknown y gives the change in V as (I − U)⁻¹ y, its residual is
ρ = (I − L)⁻¹ D⁻¹ (TV − V), and a change y lowers ρ by Â y (Eisenstat's form, one pass over P):

    t = y + U t,    s = y − (2 − diag(A) / D) t + L s,    Â y = t + s.

A step is PID-VI's, y += kp ρ + ki z + kd d, with z the integrator and d the previous step. Its gains, and a
constant added to V, are those that minimize the norm of ρ. Gains (1, 0, 0) make a plain step, which always converges.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from cpid.core.jit import inlined, kernel
from cpid.tabular.mdp.csr import CsrRows, get_csr_rows, vectorized_kernel
from cpid.tabular.mdp.model import Mdp
from cpid.tabular.planning.gain_rules import DEFAULT_ALPHA, DEFAULT_BETA
from cpid.tabular.planning.kernels import compute_squared_norm, dot_sparse_row, solve_normal_equations

_WINDOW_STEPS = 8
_fma_kernel = partial(kernel, fastmath={"contract"})


class PreconditionedPid:
    """Evaluates the Markov `chain` at `discount`. An `image` is Â times the vector of the same name."""

    def __init__(self, chain: Mdp, discount: float) -> None:
        self.discount = discount
        factors = _factorize_chain(get_csr_rows(chain.sparse_transitions), discount)
        self.lower, self.upper, self.inverse_pivots, self.correction, has_absorbing_state = factors
        vectors = np.zeros((9, chain.state_count))
        self.change, self.residual, self.image, self.scratch, self.constant_image = vectors[:5]
        self.history = vectors[5:]  # z, Â z, d, Â d
        # The factorization solves an absorbing state exactly, and a constant offset would add error there.
        if not has_absorbing_state:
            self.constant_image[:] = self.inverse_pivots
            _solve_lower(self.lower, self.constant_image)
        self.gains = np.array([1.0, 0.0, 0.0, 0.0])
        self.pending_plain_windows, self.backoff_windows = 0, 1
        # The closed-form PD gains nearly reach this rate on any reversible chain, with no factorization.
        self.max_pid_rate = (1 - math.sqrt(1 - discount)) ** 2

    def improve_values(
        self, values: np.ndarray, bellman_residual: np.ndarray, reduction: float, window_count: int
    ) -> int:
        """Update the (S,) `values` until the residual has fallen by the factor `reduction`.

        Stop after at most `window_count` windows of steps, and return the number of passes over P.
        """
        np.multiply(bellman_residual, self.inverse_pivots, out=self.residual)
        _solve_lower(self.lower, self.residual)
        self.change[:] = 0.0
        norm, pass_count, constant = math.sqrt(compute_squared_norm(self.residual)), 1, 0.0
        target_norm = norm * reduction
        for _ in range(window_count):
            is_plain, initial_norm, step_count = self.pending_plain_windows > 0, norm, 0
            while step_count < _WINDOW_STEPS and norm > target_norm:
                norm = self._take_step(is_plain)
                constant += self.gains[3]
                step_count += 1
            pass_count += step_count
            if norm <= target_norm:
                break
            self._update_backoff(is_plain, (norm / initial_norm) ** (1 / step_count))
        _solve_upper(self.upper, self.change, self.change)
        values += self.change
        values += constant / (1 - self.discount)
        return pass_count

    def _take_step(self, is_plain: bool) -> float:
        _apply_operator(self.lower, self.upper, self.correction, self.residual, self.scratch, self.image)
        if is_plain:
            self.gains[:] = 1.0, 0.0, 0.0, 0.0
        else:
            _solve_for_gains(self.residual, self.image, self.history, self.constant_image, self.gains)
        return _apply_step(self.gains, self.change, self.residual, self.image, self.history, self.constant_image)

    def _update_backoff(self, is_plain: bool, rate: float) -> None:
        """After each PID window that stalls, schedule exponentially more windows of plain steps."""
        if is_plain:
            self.pending_plain_windows -= 1
            self.history[:] = 0.0  # It would reintroduce errors that the plain steps have removed.
        elif rate > self.max_pid_rate:
            self.pending_plain_windows, self.backoff_windows = self.backoff_windows, 2 * self.backoff_windows
        else:
            self.backoff_windows = max(self.backoff_windows // 2, 1)

    def state_dict(self) -> dict[str, Any]:
        return {
            "history": self.history,
            "pending_plain_windows": self.pending_plain_windows,
            "backoff_windows": self.backoff_windows,
            "gains": self.gains,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history[:], self.gains[:] = state["history"], state["gains"]
        self.pending_plain_windows, self.backoff_windows = state["pending_plain_windows"], state["backoff_windows"]


@kernel
def _factorize_chain(rows: CsrRows, discount: float) -> tuple[CsrRows, CsrRows, np.ndarray, np.ndarray, bool]:
    """Return L / D, U / D, 1 / D, 2 − diag(A) / D, and whether any state is absorbing.

    D is what gives the factorization the same diagonal as A.
    """
    pointers, columns, entries = rows
    state_count = len(pointers) - 1
    lower = np.zeros(state_count + 1, np.uint32), np.empty_like(columns), np.empty_like(entries)
    upper = np.zeros(state_count + 1, np.uint32), np.empty_like(columns), np.empty_like(entries)
    inverse_pivots, correction = np.empty(state_count), np.empty(state_count)
    lower_count, upper_count, has_absorbing_state = 0, 0, False
    for state in range(state_count):
        diagonal, pivot_update = 1.0, 0.0
        for entry in range(pointers[state], pointers[state + 1]):
            column, weight = columns[entry], discount * entries[entry]
            if column == state:
                diagonal -= weight
            elif column > state:
                upper[1][upper_count], upper[2][upper_count] = column, weight
                upper_count += 1
            else:
                lower[1][lower_count], lower[2][lower_count] = column, weight
                lower_count += 1
                # Any pivot between the true one and A's diagonal converges, so long rows need no full search.
                for reverse_entry in range(upper[0][column], min(upper[0][column + 1], upper[0][column] + 16)):
                    if upper[1][reverse_entry] == state:
                        pivot_update += weight * upper[2][reverse_entry]
        has_absorbing_state |= lower_count == lower[0][state] and upper_count == upper[0][state]
        lower[0][state + 1], upper[0][state + 1] = lower_count, upper_count
        scale = 1 / (diagonal - pivot_update)
        inverse_pivots[state], correction[state] = scale, 2 - diagonal * scale
        _scale_and_reorder_row(lower, state, scale)
        _scale_and_reorder_row(upper, state, scale)
    return lower, upper, inverse_pivots, correction, has_absorbing_state


@inlined
def _scale_and_reorder_row(rows: CsrRows, state: int, scale: float) -> None:
    """Scale the row, and move the adjacent state's entry last: a triangular solve has only just computed its value."""
    pointers, columns, entries = rows
    for entry in range(pointers[state], pointers[state + 1]):
        entries[entry] *= scale
    for entry in range(pointers[state], pointers[state + 1]):
        if abs(np.int64(columns[entry]) - state) == 1:
            last = pointers[state + 1] - 1
            columns[entry], columns[last] = columns[last], columns[entry]
            entries[entry], entries[last] = entries[last], entries[entry]
            break


@_fma_kernel
def _solve_lower(lower: CsrRows, vector: np.ndarray) -> None:
    for state in range(len(vector)):
        vector[state] = dot_sparse_row(lower, state, vector, vector[state])


@_fma_kernel
def _solve_upper(upper: CsrRows, vector: np.ndarray, out: np.ndarray) -> None:
    for state in range(len(vector) - 1, -1, -1):
        index = np.uint64(state)
        out[index] = dot_sparse_row(upper, state, out, vector[index])


@_fma_kernel
def _apply_operator(
    lower: CsrRows, upper: CsrRows, correction: np.ndarray, y: np.ndarray, s: np.ndarray, out: np.ndarray
) -> None:
    _solve_upper(upper, y, out)
    for state in range(len(y)):
        value = dot_sparse_row(lower, state, s, y[state] - correction[state] * out[state])
        s[state] = value
        out[state] += value


@vectorized_kernel
def _solve_for_gains(
    residual: np.ndarray, image: np.ndarray, history: np.ndarray, constant_image: np.ndarray, gains: np.ndarray
) -> None:
    """Solve the normal equations for kp, ki, kd and the constant, with all their sums from one pass."""
    integral_image, previous_image = history[1], history[3]
    pp = pi = pd = pc = ii = id_ = ic = dd = dc = cc = pr = ir = dr = cr = 0.0
    for state in range(len(residual)):
        p, i, d, c = image[state], integral_image[state], previous_image[state], constant_image[state]
        r = residual[state]
        pp, pi, pd, pc, pr = pp + p * p, pi + p * i, pd + p * d, pc + p * c, pr + p * r
        ii, id_, ic, ir = ii + i * i, id_ + i * d, ic + i * c, ir + i * r
        dd, dc, dr = dd + d * d, dc + d * c, dr + d * r
        cc, cr = cc + c * c, cr + c * r
    system = np.array(((pp, pi, pd, pc, pr), (pi, ii, id_, ic, ir), (pd, id_, dd, dc, dr), (pc, ic, dc, cc, cr)))
    solve_normal_equations(system, gains)


@vectorized_kernel
def _apply_step(
    gains: np.ndarray,
    change: np.ndarray,
    residual: np.ndarray,
    image: np.ndarray,
    history: np.ndarray,
    constant_image: np.ndarray,
) -> float:
    """Apply the step and return the residual norm. The images follow the same recurrences as z and d."""
    kp, ki, kd, constant = gains[0], gains[1], gains[2], gains[3]
    integral, integral_image, previous, previous_image = history[0], history[1], history[2], history[3]
    for state in range(len(residual)):
        previous[state] = kp * residual[state] + ki * integral[state] + kd * previous[state]
        integral[state] = DEFAULT_BETA * integral[state] + DEFAULT_ALPHA * residual[state]
        change[state] += previous[state]
    total = 0.0
    for state in range(len(residual)):
        previous_image[state] = kp * image[state] + ki * integral_image[state] + kd * previous_image[state]
        integral_image[state] = DEFAULT_BETA * integral_image[state] + DEFAULT_ALPHA * image[state]
        residual[state] -= previous_image[state] + constant * constant_image[state]
        total += residual[state] * residual[state]
    return math.sqrt(total)
