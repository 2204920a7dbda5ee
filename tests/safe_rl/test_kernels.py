"""The CPU kernels and the gradients that bypass autograd, against autograd in float64."""

import copy
import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

from cpid.safe_rl import losses
from cpid.safe_rl.networks import Mlp, apply_network, compute_outputs, convert_inputs
from cpid.safe_rl.normalizer import Normalizer
from cpid.safe_rl.policy import create_policy
from cpid.safe_rl.updates.interface import Samples
from cpid.safe_rl.updates.log_ratio import convert_samples, evaluate_log_ratio

# On both sides of each size at which a kernel takes another branch.
SIZES = [1, 2, 7, 24, 25, 31, 32, 63, 64, 65, 128, 130]


def make_random_mlp(rng, activation, output_size=None):
    torch.manual_seed(rng.integers(2**31))
    input_size, *hidden_sizes, last_size = rng.choice(SIZES, rng.integers(2, 6)).tolist()
    network = Mlp(input_size, output_size or last_size, hidden_sizes, activation)
    for bias in network.biases:
        nn.init.normal_(bias, std=0.3)
    return network, torch.randn(rng.choice([*SIZES, 300]), input_size)


def apply_reference(network, inputs):
    features = inputs.double()
    for layer, (weight, bias) in enumerate(zip(network.weights, network.biases, strict=True)):
        features = getattr(torch, network.activation)(features) if layer else features
        features = nn.functional.linear(features, weight.double(), bias.double()[:, 0])
    return features


def assert_equal_to_rounding(actual_values, expected_values):
    for actual, expected in zip(actual_values, expected_values, strict=True):
        tolerance = 1e-5 * expected.abs().max().item() + 1e-7
        torch.testing.assert_close(torch.as_tensor(actual).double(), expected.double(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_outputs_and_gradients_match_autograd(activation):
    rng = np.random.default_rng(0)
    for _ in range(150):
        network, inputs = make_random_mlp(rng, activation)
        parameters, expected_outputs = list(network.parameters()), apply_reference(network, inputs)
        # PPO's clipped samples have no gradient.
        cotangent = torch.randn(expected_outputs.shape) * (torch.rand(len(inputs), 1) > 0.2)
        expected = [expected_outputs, *torch.autograd.grad(expected_outputs, parameters, cotangent.double())]

        outputs = network(inputs)
        assert outputs.grad_fn.name() == "KernelPassBackward"
        assert_equal_to_rounding([outputs, *torch.autograd.grad(outputs, parameters, cotangent)], expected)

        outputs, backpropagate = apply_network(network, convert_inputs(network, inputs))
        assert isinstance(outputs, np.ndarray)
        assert_equal_to_rounding([outputs, *map(backpropagate(cotangent.numpy()).get, parameters)], expected)


@pytest.mark.slow
def test_kernels_compiled_for_a_baseline_cpu_and_with_two_accumulators_match_autograd(tmp_path):
    """AVX-512 takes two accumulators, and the generic CPU has the narrowest registers and no fused multiply-add."""
    program = """
from cpid.safe_rl.kernels import vectors
vectors._ACCUMULATOR_COUNT = 2
import test_kernels
test_kernels.test_outputs_and_gradients_match_autograd("relu")
test_kernels.test_outputs_of_a_sample_are_identical_in_any_batch()
"""
    variables = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, env=variables, check=True)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.parametrize("is_discrete", [False, True])
def test_ppo_gradient_without_autograd_matches_the_published_loss(activation, is_discrete):
    rng, clipped_count = np.random.default_rng(1), 0
    for _ in range(30):
        action_size = int(rng.choice([2, 3, 17, 30]))
        network, inputs = make_random_mlp(rng, activation, action_size)
        space = Discrete(action_size) if is_discrete else Box(-1, 1, (action_size,))
        policy = create_policy(lambda *_, network=network: network, inputs.shape[1], space, -0.4)
        distribution = policy.create_distribution(apply_reference(network, inputs))
        actions, advantage = distribution.sample(), torch.randn(len(inputs))
        log_probs, expected_log_ratio = distribution.log_prob(actions), 0.3 * torch.randn(len(inputs))
        ratio = (log_probs - log_probs.detach() + expected_log_ratio).exp()
        expected_loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        expected = torch.autograd.grad(expected_loss, parameters := list(policy.parameters()))

        actions = actions if is_discrete else actions.float()
        old_log_probs = policy.compute_log_probs(policy(inputs), actions).detach() - expected_log_ratio
        samples = Samples(inputs, actions, old_log_probs, advantage[None])
        loss = losses.compute_clipped_loss(samples.log_ratio(policy), advantage, 0.2)
        assert loss.item() == pytest.approx(expected_loss.item(), abs=1e-5)
        results = [torch.autograd.grad(loss, parameters)]
        for batch in (samples, convert_samples(policy, samples)):
            log_ratio, backpropagate = evaluate_log_ratio(policy, batch)
            derivatives = losses.differentiate_clipped_loss(log_ratio, batch.advantages[0], 0.2)
            results.append(map(backpropagate(derivatives).get, parameters))
        assert isinstance(derivatives, np.ndarray)
        clipped_count += (derivatives == 0).sum()
        for gradients in results:
            # A bias's gradient may cancel to almost nothing, so the tolerance is relative to the largest entry of all.
            actual = torch.cat([torch.as_tensor(gradient).flatten() for gradient in gradients])
            assert_equal_to_rounding([actual], [nn.utils.parameters_to_vector(expected)])
    assert clipped_count > 100


def test_squared_error_gradient_matches_autograd():
    predictions, targets = torch.tensor([[1.0], [2], [4]], requires_grad=True), torch.tensor([[0.5], [3], [4]])
    (expected,) = torch.autograd.grad(nn.functional.mse_loss(predictions, targets), predictions)
    torch.testing.assert_close(losses.differentiate_squared_error(predictions, targets), expected)


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_double_backward_matches_autograd_with_a_frozen_layer(activation):
    torch.manual_seed(0)
    network, inputs, results = Mlp(5, 3, (64, 9), activation), torch.randn(20, 5), []
    network.weights[1].requires_grad_(False)
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    for outputs in (network(inputs), apply_reference(network, inputs)):
        gradients = torch.autograd.grad(outputs.square().sum(), parameters, create_graph=True)
        results.append(torch.autograd.grad(sum(gradient.sin().sum() for gradient in gradients), parameters))
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3 * expected.abs().max().item())


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_input_gradients_and_transforms_use_torch_operations():
    torch.manual_seed(0)
    network, inputs = Mlp(5, 3), torch.randn(4, 5)
    expected = torch.func.jacrev(partial(apply_reference, network))(inputs)
    assert_equal_to_rounding([torch.autograd.functional.jacobian(network, inputs)], [expected])
    assert_equal_to_rounding([torch.func.jacrev(network)(inputs), torch.func.jacfwd(network)(inputs)], [expected] * 2)
    assert_equal_to_rounding([torch.func.vmap(network)(inputs[:, None])[:, 0]], [network(inputs)])
    exported = torch.export.export(network, (inputs,)).module()
    assert_equal_to_rounding([exported(2 * inputs)], [network(2 * inputs)])


def test_batched_gradients_match_single_ones():
    torch.manual_seed(0)
    network, cotangents = Mlp(5, 3), torch.randn(2, 4, 3)
    compute_gradient = partial(torch.autograd.grad, network(torch.randn(4, 5)), network.weights[0], retain_graph=True)
    (batched,) = compute_gradient(cotangents, is_grads_batched=True)
    assert_equal_to_rounding(batched, [compute_gradient(cotangent)[0] for cotangent in cotangents])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda network: pickle.loads(pickle.dumps(network))])
def test_copies_and_replaced_parameters_are_used(duplicate):
    network, inputs = Mlp(5, 3), torch.randn(4, 5)
    original_outputs = network(inputs)
    copied = duplicate(network)
    nn.init.zeros_(copied.weights[-1])
    assert not copied(inputs).any()
    assert torch.equal(network(inputs), original_outputs)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(copied.parameters()), network.parameters())
    assert not network(inputs).any()


def test_subclass_of_mlp_is_not_bypassed():
    class DoubledMlp(Mlp):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    network, inputs = DoubledMlp(5, 3), torch.randn(4, 5)
    outputs = apply_network(network, convert_inputs(network, inputs))[0], compute_outputs(network, inputs.numpy())
    assert_equal_to_rounding(outputs, [2 * apply_reference(network, inputs)] * 2)


def test_outputs_of_a_sample_are_identical_in_any_batch():
    rng = np.random.default_rng(2)
    for _ in range(20):
        network, inputs = make_random_mlp(rng, "relu")
        assert torch.equal(network(inputs)[-1], network(inputs[-1:])[0])


@pytest.mark.parametrize("input_size", [5, 64])
def test_nan_input_reaches_only_its_own_outputs(input_size):
    inputs = torch.randn(4, input_size)
    inputs[2, 1] = torch.nan
    assert Mlp(input_size, 3)(inputs).isnan().all(dim=1).tolist() == [False, False, True, False]


@pytest.mark.parametrize("hidden_sizes", [(), (64,)])
def test_inputs_of_another_size_are_rejected(hidden_sizes):
    with pytest.raises(ValueError, match="do not match"):
        Mlp(5, 3, hidden_sizes)(torch.zeros(4, 6))


def test_empty_batch_has_zero_gradients():
    network = Mlp(70, 3)
    gradients = torch.autograd.grad(network(torch.zeros(0, 70)).sum(), list(network.parameters()))
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("power", [1, 2, 16])
def test_normalizer_matches_numpy(power):
    rng, normalizer = np.random.default_rng(0), Normalizer(11, [1, 4, 10], power)
    batches, powers = rng.random((3, 50, 11)), np.where(np.isin(range(11), [1, 4, 10]), power, 1)
    for batch in batches:
        normalizer.update(batch)
    observations, values = rng.normal(0, 3, (20, 11)), np.concatenate(batches) ** powers
    expected = ((observations**powers - values.mean(0)) / np.sqrt(values.var(0) + 1e-8)).clip(-10, 10)
    assert (abs(expected) == 10).any()
    np.testing.assert_allclose(normalizer(np.asfortranarray(observations)), expected, rtol=1e-6)


def test_normalizer_rejects_indices_outside_the_observation():
    with pytest.raises(ValueError, match="outside the observation"):
        Normalizer(3, [3], 2)(np.zeros((1, 3)))
    with pytest.raises(ValueError, match="does not match"):
        Normalizer(3)(np.zeros((1, 4)))
