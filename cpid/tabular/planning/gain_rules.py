"""The gain rules of PID-VI and their defaults, which the settings and `cpid.solve` share."""

import math
from enum import StrEnum

from cpid.core.errors import UserError


class GainRule(StrEnum):
    """The values of the `gains` setting."""

    AUTO = "auto"
    FIXED = "fixed"
    ADAPTIVE = "adaptive"
    REVERSIBLE = "reversible"


GAIN_NAMES = ("kp", "ki", "kd")
VI_GAINS = (1.0, 0.0, 0.0)
"""The gains with which a PID update is the plain one."""
MAX_GAIN = 1e6
DEFAULT_ALPHA, DEFAULT_BETA, DEFAULT_EPSILON = 0.05, 0.95, 1e-20
INTEGRATOR_CONSTANTS = {"alpha": DEFAULT_ALPHA, "beta": DEFAULT_BETA}
RULE_CONSTANTS = dict.fromkeys(GainRule, INTEGRATOR_CONSTANTS) | {
    GainRule.ADAPTIVE: INTEGRATOR_CONSTANTS | {"eta": 0.05, "epsilon": DEFAULT_EPSILON}
}
"""The `algo` settings that each rule uses, with their defaults."""


def get_initial_gains(rule: GainRule, discount: float) -> tuple[float, float, float]:
    """Return the default initial (kp, ki, kd) of `rule` at `discount`."""
    return compute_reversible_gains(discount) if rule is GainRule.REVERSIBLE else VI_GAINS


def compute_reversible_gains(discount: float) -> tuple[float, float, float]:
    """Return the (kp, 0, kd) with the best worst-case convergence rate on reversible chains, which is √kd."""
    if discount == 1:
        raise UserError("gains=reversible needs a discount below 1; try gains=auto")
    upper, lower = math.sqrt(1 + discount), math.sqrt(1 - discount)
    return 2 / (1 + upper * lower), 0.0, ((upper - lower) / (upper + lower)) ** 2
