import numpy as np
import pytest
import torch

from cpid.safe_rl import losses
from cpid.safe_rl.normalizer import Normalizer


@pytest.mark.parametrize("seed", range(3))
def test_gae_is_discounted_sum_of_td_errors(seed):
    rng = np.random.default_rng(seed)
    rewards_and_costs, values, next_values = rng.normal(size=(3, 30, 4, 2))
    episode_boundary = rng.random((30, 4)) < 0.15
    advantages = losses.compute_gae(rewards_and_costs, values, next_values, episode_boundary, 0.9, 0.8)
    errors = rewards_and_costs + 0.9 * next_values - values
    for step, env_index in np.ndindex(30, 4):
        last = next((later for later in range(step, 30) if episode_boundary[later, env_index]), 29)
        expected = 0.72 ** np.arange(last - step + 1) @ errors[step : last + 1, env_index]
        assert advantages[step, env_index] == pytest.approx(expected)


def test_lagrangian_advantage_is_convex_combination():
    advantage = losses.compute_lagrangian_advantage(
        torch.tensor([[2.0], [5.0]]), torch.tensor([3.0]), torch.tensor([0.1])
    )
    assert advantage.item() == pytest.approx(0.25 * 2 - 0.75 * 0.1 * 5)


def test_importance_weights_correct_sample_mean():
    actions, shift = torch.randn(200_000, generator=torch.Generator().manual_seed(0)), 0.1
    weights = losses.compute_importance_weights((actions**2 - (actions - shift) ** 2) / 2)
    assert (weights * actions).mean().item() == pytest.approx(shift, abs=0.01)
    assert losses.compute_importance_weights(torch.tensor(50.0)) == 2


def test_clipping_zeroes_only_outward_gradients():
    log_ratio = torch.tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_()
    losses.compute_clipped_loss(log_ratio, torch.tensor([1.0, -1.0, 1.0, -1.0]), 0.2).backward()
    assert (4 * log_ratio.grad).tolist() == pytest.approx([0, 1.5, -0.5, 0])


def test_cost_gradient_scale_is_norm_ratio():
    weight = torch.ones(2, requires_grad=True)
    advantages = torch.tensor([[3.0, 4.0], [0.0, 0.5], [0.0, 0.0]])
    assert losses.compute_cost_gradient_scales(
        losses.compute_gradient_norms(weight * 1, advantages, [weight])
    ) == pytest.approx([10, 1])


def test_normalizer_matches_pooled_moments():
    data, normalizer = np.random.default_rng(0).normal(3, 2, (100, 4)), Normalizer(4)
    for batch in np.split(data, [10, 45]):
        normalizer.update(batch)
    assert normalizer(data) == pytest.approx((data - data.mean(0)) / data.std(0), abs=1e-5)
