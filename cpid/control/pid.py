"""The PID rule for the Lagrange multiplier (Stooke, Achiam and Abbeel 2020, Algorithm 2).

With J_k the episode cost at iteration k, d the limit, e_k = J_k − d and (x)+ = max(x, 0):

    I_k = (I_{k−1} + K_I e_k)+
    P_k = a_P P_{k−1} + (1 − a_P) e_k
    S_k = a_D S_{k−1} + (1 − a_D) J_k
    D_k = (S_k − S_{k−n})+
    λ_k = (K_P P_k + I_k + K_D D_k)+
"""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from cpid.core.errors import UserError


@dataclass
class PIDMultiplier:
    """Turns measured episode costs into λ. Gains are per unit of raw episode cost and per update.

    Each moving average starts from its first value, so D is zero at the first update. `excess` is Σ (e_k)+.

    Args:
        kp, ki, kd: K_P, K_I and K_D.
        cost_limit: d.
        clamp_integral: Keep I at or above 0.
        p_smoothing, d_smoothing, d_delay: a_P, a_D and n.
        initial_lambda: I_0.
        max_lambda: A cap on λ and on I.
        max_integral_error: A cap on the e_k that I accumulates, as a multiple of a positive limit.
        limit_schedule: Maps a step count to the limit from then on.
    """

    kp: float
    ki: float
    kd: float
    cost_limit: float
    _: KW_ONLY
    clamp_integral: bool = True
    p_smoothing: float = 0.0
    d_smoothing: float = 0.0
    d_delay: int = 1
    initial_lambda: float = 0.0
    max_lambda: float | None = None
    max_integral_error: float | None = None
    limit_schedule: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("kp", "ki", "kd", "cost_limit", "initial_lambda", "max_lambda", "max_integral_error"):
            setting = getattr(self, name)
            if setting is not None and not 0 <= setting < math.inf:
                raise UserError(f"{name} must be finite and at least 0, got {setting}")
        if not (0 <= self.p_smoothing < 1 and 0 <= self.d_smoothing < 1 and self.d_delay >= 1):
            raise UserError("p_smoothing and d_smoothing must lie in [0, 1), and d_delay must be at least 1")
        self.value = self.i_term = self.initial_lambda
        self.p_term = self.d_term = self.excess = 0.0
        self.limit = self.cost_limit
        self.smoothed_error: float | None = None
        self.smoothed_costs: list[float] = []
        self.integral_scale = 1.0
        """Multiplies K_I in the next update."""

    def limit_at(self, steps: int) -> float:
        """Return the limit in force once `steps` steps have been taken."""
        reached_steps = [start for start in self.limit_schedule if start <= steps]
        return self.limit_schedule[max(reached_steps)] if reached_steps else self.cost_limit

    def update(self, cost: float, steps: int = 0) -> float:
        """Take the cost J_k, measured after `steps` steps, and return λ_k."""
        if not math.isfinite(cost):
            raise UserError(f"the multiplier needs a finite cost, got {cost}")
        cost = float(cost)
        cap = math.inf if self.max_lambda is None else self.max_lambda
        self.limit = self.limit_at(steps)
        error = cost - self.limit
        self.excess += max(error, 0.0)

        # Without the floor, the integral winds down under the limit and delays the response to a later violation.
        floor = 0.0 if self.clamp_integral else -math.inf
        # An error is never below −d, so a spell at many times the limit would take as many times longer to unwind.
        max_error = (self.max_integral_error or 0) * self.limit or math.inf
        self.i_term = min(max(self.i_term + self.ki * self.integral_scale * min(error, max_error), floor), cap)

        self.smoothed_error = _update_ema(self.smoothed_error, error, self.p_smoothing)
        self.p_term = self.kp * self.smoothed_error

        history = self.smoothed_costs
        smoothed_cost = _update_ema(history[-1] if history else None, cost, self.d_smoothing)
        self.smoothed_costs = [*history[-self.d_delay :], smoothed_cost]
        self.d_term = self.kd * max(smoothed_cost - self.smoothed_costs[0], 0.0)

        self.value = min(max(self.p_term + self.i_term + self.d_term, 0.0), cap)
        return self.value

    def terms(self) -> dict[str, float]:
        """Return the latest update as columns of `metrics.csv`."""
        return {
            "cost_limit": self.limit,
            "lambda": self.value,
            "p_term": self.p_term,
            "i_term": self.i_term,
            "d_term": self.d_term,
            "u": self.value / (1 + self.value),
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the controller's state as plain numbers, for `load_state_dict`."""
        return {
            "value": self.value,
            "p_term": self.p_term,
            "i_term": self.i_term,
            "d_term": self.d_term,
            "limit": self.limit,
            "excess": self.excess,
            "smoothed_error": self.smoothed_error,
            "smoothed_costs": self.smoothed_costs,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a `state` that `state_dict` returned."""
        self.value, self.limit, self.excess = state["value"], state["limit"], state["excess"]
        self.p_term, self.i_term, self.d_term = state["p_term"], state["i_term"], state["d_term"]
        self.smoothed_error, self.smoothed_costs = state["smoothed_error"], state["smoothed_costs"]


class PredictivePID(PIDMultiplier):
    """P acts on the cost that an update is about to cause, so λ responds within the update."""

    previous_error: float | None = None

    def update(self, cost: float, steps: int = 0) -> float:
        self.previous_error = self.smoothed_error
        return super().update(cost, steps)

    def weight(self, predicted_cost: float) -> float:
        """Return λ_k as it would be if P had been given this cost."""
        error = _update_ema(self.previous_error, predicted_cost - self.limit, self.p_smoothing)
        multiplier = max(self.kp * error + self.i_term + self.d_term, 0.0)
        return multiplier if self.max_lambda is None else min(multiplier, self.max_lambda)


def _update_ema(average: float | None, value: float, ema_decay: float) -> float:
    return value if average is None else ema_decay * average + (1 - ema_decay) * value
