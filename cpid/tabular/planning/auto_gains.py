"""`gains=auto`: PID value iteration with gains fitted at every update, and safeguards against divergence.

While the greedy policy is unchanged, a step D reduces the residual B by L D, with L = I − γP. One backup gives L B,
and L (X_k − X_{k−1}) is the last change in B, so least squares gives the kp and kd that minimize the residual norm.
If they reduce it little, a second backup gives L z and hence ki. The next residual is then known too, and needs a
backup only if the policy has changed.

Three safeguards fall back to VI steps, with gains (1, 0, 0):

- **Residual envelope.** A step is redone if it leaves ‖B_k‖ above 10 γ^(k−j) ‖B_j‖ for any earlier j. A VI step never
  does, so the residual decreases at VI's guaranteed rate.
- **Backup budget.** VI is often much faster than guaranteed, as when all episodes are short. Each backup of a PID step
  is charged to a budget, which is credited with the number of VI steps that the same progress would have taken.
- **Fast VI.** In control, a value that overshoots on a cycle decays only at the guaranteed rate. So PID steps do not
  start while VI steps converge ten times faster than that rate, which always holds at discount 1.
"""

import math
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from cpid.core.jit import kernel
from cpid.tabular.mdp.csr import vectorized_kernel
from cpid.tabular.planning import kernels
from cpid.tabular.planning.gain_rules import VI_GAINS
from cpid.tabular.planning.pid_vi import PidVi, PidViParameters, PidViState
from cpid.tabular.planning.termination import COLUMNS, RUNNING

_RESIDUAL_COLUMN, _BOUND_COLUMN = COLUMNS.index("residual"), COLUMNS.index("error_bound")
_ENVELOPE_FACTOR = 10.0
_INITIAL_VI_STEPS, _FALLBACK_VI_STEPS = 6, 8
_INITIAL_BUDGET, _REFILLED_BUDGET, _BUDGET_PER_VI_STEP = 16.0, 10.0, 0.12
_MIN_VI_RATE, _WARMUP_ITERATIONS = 0.05, 300
_MIN_REDUCTION, _MIN_REDUCTION_FROM_KI = 0.02, 0.1
_FAST_VI_RATE_FACTOR = 10.0
_MIN_RATIO_BETWEEN_BACKUPS = 1e-4
_CONVERGED_RATIO, _MAX_STALE_FRACTION = 1e-5, 1e-14


@dataclass
class _SafeguardState:
    pending_vi_steps: int = _INITIAL_VI_STEPS
    """VI steps to take before the next PID step."""
    backup_budget: float = _INITIAL_BUDGET
    residual_envelope: float = math.inf
    vi_rate: float | None = None
    """−log of the factor by which a VI step reduces the residual norm. None while the budget is being refilled."""
    min_residual_norm: float = math.inf
    last_exact_residual: float = math.inf
    """The last residual that was computed by a backup, not predicted."""


_SAFEGUARD_KEYS = (
    "pending_vi_steps",
    "backup_budget",
    "residual_envelope",
    "vi_rate",
    "min_residual_norm",
    "last_exact_residual",
)
"""The checkpoint key of each field of `_SafeguardState`."""


class AutoGainPidVi:
    """Chooses the gains of `pid_vi` at every update. A metrics row has the gains of the update that produced it."""

    def __init__(self, pid_vi: PidVi) -> None:
        self.pid_vi, self.safeguard = pid_vi, _SafeguardState()
        self.last_row, self.iteration, self.status = pid_vi.last_row, pid_vi.iteration, pid_vi.status
        # The change in V that a gain of 1 makes, for kp, ki and kd, and P times the first two.
        self.directions = np.zeros((3, pid_vi.mdp.state_count))
        self.expectations = np.zeros((2, len(pid_vi.mdp.rewards)))
        self.predicted_residual = np.empty(len(pid_vi.mdp.rewards))

    @property
    def values(self) -> np.ndarray:
        return self.pid_vi.values

    @property
    def greedy_pairs(self) -> np.ndarray:
        return self.pid_vi.greedy_pairs

    def run_iterations(self, iterations: int) -> np.ndarray:
        pid_vi, safeguard = self.pid_vi, self.safeguard
        if not safeguard.pending_vi_steps and safeguard.vi_rate is None:
            self._measure_vi_rate()
        if safeguard.pending_vi_steps:
            pid_vi.state.gains[:] = VI_GAINS
            rows = pid_vi.run_iterations(min(iterations, safeguard.pending_vi_steps))
            safeguard.pending_vi_steps -= len(rows)
            safeguard.last_exact_residual = pid_vi.last_row[_RESIDUAL_COLUMN]
            for _ in rows:  # Per row, so that rounding does not depend on where a run is resumed.
                safeguard.backup_budget += _BUDGET_PER_VI_STEP
                safeguard.residual_envelope *= pid_vi.parameters.discount
        else:
            self._take_pid_step()
            rows = pid_vi.last_row[None]
        self.last_row, self.iteration, self.status = pid_vi.last_row, pid_vi.iteration, pid_vi.status
        return rows

    def _measure_vi_rate(self) -> None:
        """Measure the convergence rate of VI steps, and schedule more of them if the fast-VI safeguard applies."""
        state, safeguard = self.pid_vi.state, self.safeguard
        previous_norm, norm = (
            math.sqrt(kernels.compute_squared_norm(vector)) for vector in (state.directions[0], state.residual)
        )
        rate, is_control = _compute_log_reduction(previous_norm, norm), len(state.x) > len(state.greedy_pairs)
        if is_control and rate >= _FAST_VI_RATE_FACTOR * (1 - self.pid_vi.parameters.discount):
            safeguard.pending_vi_steps = _FALLBACK_VI_STEPS
        else:
            safeguard.vi_rate, safeguard.min_residual_norm = max(rate, _MIN_VI_RATE), norm

    def _take_pid_step(self) -> None:
        pid_vi, safeguard, backups = self.pid_vi, self.safeguard, self.pid_vi.backups
        parameters, state, residual = pid_vi.parameters, pid_vi.state, pid_vi.last_row[_RESIDUAL_COLUMN]
        safeguard.residual_envelope = parameters.discount * min(
            safeguard.residual_envelope, _ENVELOPE_FACTOR * residual
        )
        gains, norm, predicted_norm = self._fit_gains()
        if not predicted_norm < self._max_residual_ratio * norm:
            gains, safeguard.pending_vi_steps = np.array(VI_GAINS), _FALLBACK_VI_STEPS

        state.gains[:] = gains
        _predict_residual(parameters, state, self.expectations, self.predicted_residual)
        values = _predict_values(pid_vi.values, gains, self.directions)
        pid_vi.apply_update()
        state.residual[:] = self.predicted_residual
        pid_vi.update_metrics()
        # A backup is needed if the policy has changed, rounding error may have accumulated, or the run would stop.
        rounding_error = parameters.relative_rounding_error * float(abs(values).max())
        residual = pid_vi.last_row[_RESIDUAL_COLUMN]
        if (
            abs(values - pid_vi.values).max() > 1e-9 * residual + 16 * rounding_error
            or residual < max(_MIN_RATIO_BETWEEN_BACKUPS * safeguard.last_exact_residual, 100 * rounding_error)
            or pid_vi.status != RUNNING
        ):
            self._back_up()
        else:
            pid_vi.last_row[_BOUND_COLUMN] *= 2  # A conservative margin for the prediction's error.
        if not pid_vi.last_row[_RESIDUAL_COLUMN] <= safeguard.residual_envelope and tuple(gains) != VI_GAINS:
            pid_vi.redo_as_vi_update()
            self._back_up()
            safeguard.pending_vi_steps = _FALLBACK_VI_STEPS
        self._update_budget(pid_vi.backups - backups)

    @property
    def _max_residual_ratio(self) -> float:
        """The largest residual ratio at which a PID step is taken: twice the reduction that VI guarantees."""
        return 1 - max(2 * (1 - self.pid_vi.parameters.discount), _MIN_REDUCTION)

    def _fit_gains(self) -> tuple[np.ndarray, float, float]:
        """Return the least-squares gains, and the residual norm before and after a step with them."""
        pid_vi, directions, expectations = self.pid_vi, self.directions, self.expectations
        parameters, state = pid_vi.parameters, pid_vi.state
        _compute_value_directions(parameters, state, directions)
        pid_vi.multiply_vectors(directions[:1], expectations[:1])
        gains, norm, predicted_norm = _solve_for_gains(parameters, state, expectations, False)
        if not predicted_norm < self._max_residual_ratio * norm and not _is_integrator_stale(state):
            pid_vi.multiply_vectors(directions[1:2], expectations[1:])
            gains_with_ki, _, norm_with_ki = _solve_for_gains(parameters, state, expectations, True)
            if norm_with_ki < (1 - _MIN_REDUCTION_FROM_KI) * predicted_norm:
                return gains_with_ki, norm, norm_with_ki
        return gains, norm, predicted_norm

    def _back_up(self) -> None:
        self.pid_vi.back_up()
        self.pid_vi.update_metrics()
        self.safeguard.last_exact_residual = self.pid_vi.last_row[_RESIDUAL_COLUMN]

    def _update_budget(self, backups: int) -> None:
        safeguard, norm = self.safeguard, math.sqrt(kernels.compute_squared_norm(self.pid_vi.state.residual))
        assert safeguard.vi_rate is not None
        # In early iterations VI may be about to converge regardless of its rate, so progress is weighted less.
        warmup_weight = min(self.pid_vi.iteration / _WARMUP_ITERATIONS, 1.0)
        safeguard.backup_budget += (
            warmup_weight * _compute_log_reduction(safeguard.min_residual_norm, norm) / safeguard.vi_rate - backups
        )
        safeguard.min_residual_norm = min(safeguard.min_residual_norm, norm)
        if safeguard.backup_budget <= 0:
            safeguard.pending_vi_steps = math.ceil((_REFILLED_BUDGET - safeguard.backup_budget) / _BUDGET_PER_VI_STEP)
            safeguard.vi_rate = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "pid_vi": self.pid_vi.state_dict(),
            "safeguard": dict(zip(_SAFEGUARD_KEYS, astuple(self.safeguard), strict=True)),
            "last_row": self.last_row,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pid_vi.load_state_dict(state["pid_vi"])
        self.safeguard = _SafeguardState(*(state["safeguard"][key] for key in _SAFEGUARD_KEYS))
        self.pid_vi.last_row = state["last_row"]
        self.last_row, self.iteration, self.status = self.pid_vi.last_row, self.pid_vi.iteration, self.pid_vi.status


def _compute_log_reduction(previous_norm: float, norm: float) -> float:
    return math.log(previous_norm / norm) if 0 < norm < previous_norm else 0.0


@kernel
def _compute_value_directions(parameters: PidViParameters, state: PidViState, directions: np.ndarray) -> None:
    x, residual, z, pair_offsets = state.x, state.residual, state.directions[1], parameters.pair_offsets
    for index, greedy_pair in enumerate(state.greedy_pairs):
        increase, previous_value = -np.inf, -np.inf
        for pair in range(pair_offsets[index], pair_offsets[index + 1]):
            # Exact for a VI step even if that changes the policy.
            increase = max(increase, x[pair] - x[greedy_pair] + residual[pair])
            previous_value = max(previous_value, state.previous[pair])
        directions[0, index], directions[2, index] = increase, x[greedy_pair] - previous_value
        directions[1, index] = parameters.beta * z[greedy_pair] + parameters.alpha * residual[greedy_pair]


@kernel
def _predict_values(values: np.ndarray, gains: np.ndarray, directions: np.ndarray) -> np.ndarray:
    return values + gains[0] * directions[0] + gains[1] * directions[1] + gains[2] * directions[2]


@vectorized_kernel
def _solve_for_gains(
    parameters: PidViParameters, state: PidViState, expectations: np.ndarray, with_ki: bool
) -> tuple[np.ndarray, float, float]:
    residual, last_residual, z = state.residual, state.directions[0], state.directions[1]
    pp = pi = pd = ii = id_ = dd = pr = ir = dr = rr = 0.0
    for pair in range(len(residual)):
        r = residual[pair]
        p, d = r - parameters.discount * expectations[0, pair], last_residual[pair] - r
        i = (
            parameters.beta * z[pair] + parameters.alpha * r - parameters.discount * expectations[1, pair]
            if with_ki
            else 0.0
        )
        pp, pi, pd, pr = pp + p * p, pi + p * i, pd + p * d, pr + p * r
        ii, id_, ir = ii + i * i, id_ + i * d, ir + i * r
        dd, dr, rr = dd + d * d, dr + d * r, rr + r * r
    gains = np.empty(3)
    kernels.solve_normal_equations(np.array(((pp, pi, pd, pr), (pi, ii, id_, ir), (pd, id_, dd, dr))), gains)
    return gains, math.sqrt(rr), math.sqrt(max(rr - gains[0] * pr - gains[1] * ir - gains[2] * dr, 0.0))


@kernel
def _predict_residual(
    parameters: PidViParameters, state: PidViState, expectations: np.ndarray, out: np.ndarray
) -> None:
    residual, last_residual, z = state.residual, state.directions[0], state.directions[1]
    kp, ki, kd = state.gains[0], state.gains[1], state.gains[2]
    for pair in range(len(residual)):
        r = residual[pair]
        out[pair] = r - kp * (r - parameters.discount * expectations[0, pair]) - kd * (last_residual[pair] - r)
        if ki:
            out[pair] -= ki * (
                parameters.beta * z[pair] + parameters.alpha * r - parameters.discount * expectations[1, pair]
            )


@vectorized_kernel
def _is_integrator_stale(state: PidViState) -> bool:
    """Return whether z holds errors of pairs that have since converged, which a step along z would reintroduce."""
    residual, last_residual, z = state.residual, state.directions[0], state.directions[1]
    stale_sum = total_sum = 0.0
    for pair in range(len(z)):
        has_converged = abs(residual[pair]) + abs(last_residual[pair]) < _CONVERGED_RATIO * abs(z[pair])
        stale_sum, total_sum = stale_sum + (z[pair] ** 2 if has_converged else 0.0), total_sum + z[pair] ** 2
    return stale_sum > _MAX_STALE_FRACTION * total_sum
