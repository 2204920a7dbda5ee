import numpy as np
import pytest
from scipy import stats as reference

from cpid.core import stats


@pytest.mark.parametrize(("crashes", "episodes"), [(0, 100), (0, 4000), (3, 1000), (20, 100), (40, 4000), (7, 7)])
@pytest.mark.parametrize("scale", [1, 50])
def test_two_valued_interval_is_clopper_pearson(crashes, episodes, scale):
    costs, expected = scale * 1.0 * (np.arange(episodes) < crashes), reference.binomtest(crashes, episodes)
    assert stats.compute_bounded_interval(costs, scale) == pytest.approx(scale * np.array(expected.proportion_ci()))


@pytest.mark.parametrize("count", [5, 40, 400])
@pytest.mark.parametrize("maximum", [200, 1000])
def test_bounded_interval_matches_dirichlet_sampling(count, maximum):
    rng = np.random.default_rng(0)
    costs, weights = rng.exponential(20, count), rng.dirichlet(np.ones(count + 1), 10_000)
    expected = np.quantile(weights @ np.r_[costs, 0], 0.025), np.quantile(weights @ np.r_[costs, maximum], 0.975)
    low, high = stats.compute_bounded_interval(costs, maximum)
    assert high == pytest.approx(expected[1], rel=0.04)
    # The approximation ignores a left skew, which widens the lower end of a small sample.
    assert -0.1 < (low - expected[0]) / costs.mean() < 0.01


@pytest.mark.parametrize("costs", [[0.0, 0.0, 100.0], [3.0, 5.0, 40.0]])
def test_interval_for_larger_count_equals_that_of_repeated_samples(costs):
    expected = stats.compute_bounded_interval(np.tile(costs, 8), 100)
    assert stats.compute_bounded_interval(np.array(costs), 100, count=24) == pytest.approx(expected)


def test_large_normal_sample_matches_t_interval():
    costs = np.random.default_rng(0).normal(25, 5, 1000)
    assert stats.compute_bounded_interval(costs, 50) == pytest.approx(stats.compute_mean_interval(costs)[1], abs=0.08)
