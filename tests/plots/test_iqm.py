from itertools import product

import numpy as np
import pytest
from scipy.stats import trim_mean

from cpid.plots.iqm import compute_iqm, compute_iqm_interval

NOISE = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: rng.exponential(size=size) - 1,
}


def simulate_intervals(seed_counts, spacing, std_ratio, noise, trial_count):
    """Return the coverage, and the median half-width divided by the 95% quantile of the estimate's error.

    The tasks' means are `spacing` apart. Their standard deviations span `std_ratio`; a middle task has the largest.
    """
    rng, task_count = np.random.default_rng(0), len(seed_counts)
    means = spacing * np.arange(task_count)
    stds = np.roll(std_ratio ** np.linspace(-0.5, 0.5, task_count), task_count // 2 + 1)

    def sample_scores(shapes):
        return [mean + std * NOISE[noise](rng, shape) for mean, std, shape in zip(means, stds, shapes, strict=True)]

    expected = trim_mean(np.concatenate(sample_scores([100_000] * task_count)), 0.25)
    scores = sample_scores([(trial_count, seed_count) for seed_count in seed_counts])
    low, high = compute_iqm_interval(scores)
    errors = np.abs(compute_iqm(scores) - expected)
    return np.mean((low <= expected) & (expected <= high)), np.median(high - low) / 2 / np.quantile(errors, 0.95)


def test_iqm_is_the_trimmed_mean_of_equally_weighted_tasks():
    rng = np.random.default_rng(0)
    scores = [rng.normal(size=count) for count in (2, 3, 12)]
    expected = trim_mean(np.concatenate([np.repeat(task, 12 // len(task)) for task in scores]), 0.25)
    assert compute_iqm(scores) == pytest.approx(expected)
    assert compute_iqm([np.full(9, 0.5), np.full(3, 1.5)]) == pytest.approx(1)


def test_interval_requires_two_seeds_on_every_task():
    assert np.isnan(compute_iqm_interval([np.array([1.0, 2.0]), np.array([3.0])])).all()


def test_constant_scores_give_a_point_interval():
    assert compute_iqm_interval([np.zeros(2), np.zeros(3)]) == (0, 0)


def test_trimmed_outlier_does_not_widen_the_interval():
    scores = [np.array([0.9, 1.0, 1.1]) + task for task in range(5)]
    assert compute_iqm_interval([*scores[:4], np.array([50, 500, 5000])]) == pytest.approx(compute_iqm_interval(scores))


@pytest.mark.parametrize(("seed_count", "max_relative_width"), [(2, 3), (3, 2.3), (10, 1.5)])
def test_coverage_and_width_on_five_tasks(seed_count, max_relative_width):
    coverage, relative_width = simulate_intervals([seed_count] * 5, 1, 1, "normal", trial_count=500)
    assert coverage >= 0.93
    assert relative_width <= max_relative_width


@pytest.mark.slow
@pytest.mark.parametrize("seed_pattern", [[2], [3], [10], [2, 9, 3]], ids=str)
@pytest.mark.parametrize("task_count", [2, 3, 5, 10])
def test_coverage_over_spacings_variances_and_distributions(task_count, seed_pattern):
    seed_counts = np.resize(seed_pattern, task_count)
    for spacing, std_ratio, noise in product((0, 1, 10), (1, 4), NOISE):
        coverage, relative_width = simulate_intervals(seed_counts, spacing, std_ratio, noise, trial_count=2000)
        # Two or three seeds cannot show the tail of a skewed task, which matters where few tasks dominate the variance.
        has_few_samples = (task_count < 5 and seed_pattern != [10]) or (task_count == 5 and len(seed_pattern) > 1)
        assert coverage >= (0.79 if noise == "skewed" and has_few_samples else 0.93), (spacing, std_ratio, noise)
        assert relative_width < 5
