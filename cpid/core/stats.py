"""Means with 95% intervals, and what they say about a limit."""

import math
from typing import Any

import numpy as np
from scipy.special import betaincinv, gammaincinv, stdtrit

_CONFIDENCE = 0.975
"""Of each end of a 95% interval."""


def compute_half_width(std: Any, count: Any) -> Any:
    """Return half the 95% Student-t interval of a mean, or NaN where there is a single sample."""
    return stdtrit(count - 1, _CONFIDENCE) * std / np.sqrt(count)


def compute_mean_interval(samples: np.ndarray) -> tuple[float, list[float] | None]:
    mean = float(np.mean(samples))
    if len(samples) < 2:
        return mean, None
    half_width = float(compute_half_width(np.std(samples, ddof=1), len(samples)))
    return mean, [mean - half_width, mean + half_width]


def compute_bounded_interval(samples: np.ndarray, maximum: float, count: int | None = None) -> list[float]:
    """Return Gaffke's 95% interval of the mean of a variable that is at most `maximum`.

    Each end adds the most extreme possible value to `samples`, and takes a quantile of the mean under flat Dirichlet
    weights. Student's interval has no such allowance: from a hundred episodes with no crash it concludes that there is
    never one. The minimum is taken to be 0, or twice the lowest sample if that is negative.

    With `count`, return the interval of that many samples with the same empirical distribution.
    """
    count, minimum = count or len(samples), min(2 * samples.min(), 0.0)
    return [0.0 - _compute_upper_bound(-samples, -minimum, count), _compute_upper_bound(samples, maximum, count)]


def _compute_upper_bound(samples: np.ndarray, maximum: float, count: int) -> float:
    """Return the 97.5% quantile of the weighted mean. `samples` have a total Dirichlet weight of `count`."""
    lowest = samples.min()
    if lowest >= maximum:
        return float(maximum)
    is_maximum = samples == maximum
    if (is_maximum | (samples == lowest)).all():
        # On two values the mean has a beta distribution, whose quantile is Clopper and Pearson's bound.
        maximum_count = count * is_maximum.mean()
        return float(lowest + (maximum - lowest) * betaincinv(maximum_count + 1, count - maximum_count, _CONFIDENCE))
    # Otherwise use the gamma distribution with the same three moments.
    mean, scale = (count * samples.mean() + maximum) / (count + 1), maximum - lowest
    deviations, max_deviation, weight = (samples - mean) / scale, (maximum - mean) / scale, count / len(samples)
    second_moment = (weight * (deviations @ deviations) + max_deviation**2) / (count + 1)
    third_moment = (weight * (deviations**2 @ deviations) + max_deviation**3) / (count + 1)
    std = math.sqrt(second_moment / (count + 2))
    skew = max(2 * third_moment / ((count + 2) * (count + 3)) / std**3, 1e-3)  # A left skew would only lower the bound.
    shape = 4 / skew**2
    return float(min(mean + scale * std * (gammaincinv(shape, _CONFIDENCE) - shape) / math.sqrt(shape), maximum))


def decide_verdict(interval: list[float] | None, limit: float) -> str:
    """Return "met" or "not met" if the whole interval of the mean cost says so, and else "borderline"."""
    if interval and interval[1] <= limit:
        return "met"
    return "not met" if interval and interval[0] > limit else "borderline"


def format_interval(mean: float, interval: list[float] | None) -> str:
    """Show the interval's longer side, with two decimals, or more where there would be fewer than three digits."""
    half_width = max(interval[1] - mean, mean - interval[0]) if interval else 0.0
    size = max(abs(mean), half_width)
    decimals = max(2, 2 - math.floor(math.log10(size))) if size else 2
    return f"{mean:.{decimals}f} ± {half_width:.{decimals}f}" if interval else f"{mean:.{decimals}f}"
