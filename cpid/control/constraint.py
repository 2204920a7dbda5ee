"""A limit on one cost, with the rule that sets its multiplier."""

import math
from typing import Any, Protocol

import numpy as np

from cpid.control.head_start import DecayingOffset
from cpid.control.pid import PIDMultiplier
from cpid.core.components import get_component_metrics, pack_state, unpack_state
from cpid.core.errors import RunFailure


class MultiplierRule(Protocol):
    """Constructed from `cost_limit=` and its own arguments. docs/own-parts.md lists its optional members."""

    def update(self, cost: float, steps: int) -> float:
        """Take the episode cost measured after `steps` steps, and return λ."""


class Constraint:
    """Adapts a multiplier rule, and tracks the latest λ (`value`), the `limit` and `excess`, which is Σ (J_k − d)+.

    Args:
        rule: The built-in PID rule or a user's.
        limit: d.
        name: The rule's name in error messages.
        head_start: Added to the initial λ. It is part of the PID rule's integral, and otherwise it decays.
    """

    def __init__(self, rule: MultiplierRule, limit: float, name: str = "multiplier", head_start: float = 0.0) -> None:
        self.rule, self.limit, self.name = rule, limit, name
        self.target_scale = 1.0
        """The target is this multiple of the limit, unless `set_target` has given one."""
        self._target: float | None = None
        self._error_scale = 1.0
        self.excess, self.updated = 0.0, False
        self._get_limit = getattr(rule, "limit_at", lambda steps: limit)
        self._get_weight: Any = getattr(rule, "weight", None)
        self._observe_episodes = getattr(rule, "observe_episodes", None)
        self._max_lambda = getattr(rule, "max_lambda", None)
        self.value = self._validate_multiplier(getattr(rule, "initial_lambda", 0.0)) + head_start
        self._pid = rule if isinstance(rule, PIDMultiplier) else None
        if self._pid:
            self._pid.value = self._pid.i_term = self.value
        decays = head_start and not (self._pid and self._pid.ki)
        self._offset = DecayingOffset(head_start, head_start) if decays else None

    @property
    def is_predictive(self) -> bool:
        """Whether the rule gives λ for each gradient step."""
        return self._get_weight is not None

    @property
    def target(self) -> float:
        """The cost at which the rule sees no error."""
        return self.target_scale * self.limit if self._target is None else self._target

    def set_target(self, target: float, error_scale: float, integral_scale: float) -> None:
        """Target the cost `target`. The factors multiply the error that any rule sees, and the PID rule's K_I."""
        self._target, self._error_scale = target, error_scale
        if self._pid:
            self._pid.integral_scale = integral_scale

    def _to_rule_input(self, cost: float) -> float:
        """A rule knows only the limit, so it gets a cost that is as far from the limit as `cost` is from the target."""
        return self._error_scale * cost + (self.limit - self._error_scale * self.target)

    def report_episodes(self, costs: np.ndarray) -> None:
        """Offer the rule the `costs` of the episodes that have just ended."""
        if self._observe_episodes:
            self._observe_episodes(costs.copy())

    def update(self, cost: float | None, steps: int, progress_remaining: float = 1.0, freeze: bool = False) -> float:
        """Return λ after `steps` steps. It is unchanged if `cost` is None or `freeze` is set."""
        self.limit = self._get_limit(steps)
        if cost is not None:
            self.excess += max(cost - self.limit, 0.0)
        if cost is not None and not freeze:
            if self._offset:
                self._offset.decay_value(progress_remaining)
                if self._pid:
                    self._pid.i_term = self._pid.initial_lambda + self._offset.value
            self.value, self.updated = self._add_offset(self.rule.update(self._to_rule_input(cost), steps)), True
        return self.value

    def predict_multiplier(self, predicted_cost: float) -> float:
        """Return λ for one gradient step, at which the policy's episode cost is `predicted_cost`."""
        if not self.is_predictive:
            return self.value
        return self._add_offset(self._get_weight(self._to_rule_input(predicted_cost)))

    def _add_offset(self, multiplier: Any) -> float:
        return self._validate_multiplier(multiplier) + (self._offset.value if self._offset and not self._pid else 0.0)

    def _validate_multiplier(self, multiplier: Any) -> float:
        value = multiplier.item() if hasattr(multiplier, "item") else multiplier
        if not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise RunFailure(f"the {self.name} gave λ = {value}, which must be a finite number of at least 0")
        return float(value)

    def get_metrics(self) -> dict[str, Any]:
        """Return its columns of the metrics."""
        try:
            rule_terms = get_component_metrics(self.rule)
        except AttributeError:
            if self.updated:
                raise
            rule_terms = {}  # A rule need not have terms before its first update.
        common = {"cost_limit": self.limit, "lambda": self.value}
        return common | rule_terms | common | {"u": self.value / (1 + self.value)}

    def describe_cap(self) -> str:
        """Return a sentence for the summary if λ ended at its cap, and otherwise ""."""
        if self.value == self._max_lambda:
            return f" λ ended at its cap of {self.value:g}; raise algo.max_lambda, or set it to null."
        return ""

    def state_dict(self) -> dict[str, Any]:
        state = {"value": self.value, "limit": self.limit, "excess": self.excess, "updated": self.updated}
        offset = {"offset": self._offset.state_dict()} if self._offset else {}
        return state | offset | {"rule": pack_state(self.rule, self.name)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value, self.limit, self.excess = state["value"], state["limit"], state["excess"]
        self.updated = state["updated"]
        self.rule.load_state_dict(unpack_state(state["rule"]))  # type: ignore[attr-defined]
        if self._offset:
            self._offset.load_state_dict(state["offset"])
