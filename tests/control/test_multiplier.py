import math

import numpy as np
import pytest

from cpid import PIDMultiplier
from cpid.control.pid import PredictivePID

COSTS = [5, 5, 35, 45, 30, 20]


def compute_multipliers(multiplier, costs=COSTS):
    return [multiplier.update(cost) for cost in costs]


def test_algorithm_2_reference_values():
    assert compute_multipliers(PIDMultiplier(0.1, 0.01, 0.05, 25)) == pytest.approx([0, 0, 2.6, 2.8, 0.85, 0])


def test_unclamped_integral_reference_values():
    multiplier = PIDMultiplier(0.1, 0.01, 0.05, 25, clamp_integral=False)
    assert compute_multipliers(multiplier) == pytest.approx([0, 0, 2.2, 2.4, 0.45, 0])


def test_smoothed_and_delayed_reference_values():
    multiplier = PIDMultiplier(0.1, 0.01, 0.05, 25, p_smoothing=0.5, d_smoothing=0.5, d_delay=2)
    multiplier.load_state_dict(multiplier.state_dict() | {"smoothed_error": 0.0, "smoothed_costs": [0.0, 0.0]})
    assert compute_multipliers(multiplier) == pytest.approx([0, 0, 0.69375, 2.596875, 1.6234375, 0.39375])


def test_constant_cost_has_no_derivative_term():
    assert compute_multipliers(PIDMultiplier(0, 0, 1, 25, d_smoothing=0.5, d_delay=3), [40] * 5) == [0] * 5


@pytest.mark.parametrize("seed", range(5))
def test_integral_only_is_projected_dual_ascent(seed):
    multiplier, expected = PIDMultiplier(0, 0.03, 0, 25, initial_lambda=0.5), 0.5
    for cost in np.random.default_rng(seed).uniform(0, 50, 200):
        expected = max(expected + 0.03 * (cost - 25), 0)
        assert multiplier.update(cost) == pytest.approx(expected)


def test_max_lambda_prevents_integral_windup():
    assert compute_multipliers(PIDMultiplier(0, 1, 0, 25, max_lambda=2), [100, 100, 24]) == [2, 2, 1]


def test_limit_schedule_changes_limit():
    multiplier = PIDMultiplier(1, 0, 0, 10, limit_schedule={200: 20, 100: 35})
    assert [multiplier.update(40, steps) for steps in (99, 100, 200)] == [30, 5, 20]


@pytest.mark.parametrize("invalid_gain", [-1, math.nan, math.inf])
def test_invalid_gain_is_rejected(invalid_gain):
    with pytest.raises(ValueError, match="ki"):
        PIDMultiplier(0, invalid_gain, 0, 25)


def test_nan_cost_is_rejected_without_state_change():
    multiplier = PIDMultiplier(0, 0.1, 0, 25)
    with pytest.raises(ValueError, match="finite"):
        multiplier.update(math.nan)
    assert multiplier.update(35) == pytest.approx(1)


@pytest.mark.parametrize("smoothing", [0, 0.75])
def test_predicted_cost_affects_only_p_term(smoothing):
    multiplier = PredictivePID(0.1, 0.01, 0.05, 25, p_smoothing=smoothing)
    value = compute_multipliers(multiplier, COSTS[:4])[-1]
    assert multiplier.weight(45) == pytest.approx(value)
    assert multiplier.weight(55) == pytest.approx(value + 0.1 * 10 * (1 - smoothing))
