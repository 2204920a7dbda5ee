"""Adam and SOAP, against torch's Adam and against each other."""

import pytest
import torch
from torch import nn

from cpid.safe_rl.adam import Adam
from cpid.safe_rl.soap import Soap


def make_regression_problem(seed, input_size=8, output_size=3):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(256, input_size, generator=generator)
    return inputs, inputs @ torch.randn(input_size, output_size, generator=generator)


def run_steps(weights, optimizer, problem, learning_rates):
    for learning_rate in learning_rates:
        weights.grad = None
        nn.functional.mse_loss(problem[0] @ weights.float(), problem[1]).backward()
        if isinstance(optimizer, Adam):
            optimizer.step({weights: weights.grad}, learning_rate)
        else:
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()


def test_soap_follows_weak_gradient_under_correlated_noise():
    signs = torch.tensor([1.0, -1, 1, -1])
    noise, signal = torch.ones(4, 4), signs.outer(signs)
    soap_weights, adam_weights = (nn.Parameter(torch.zeros(4, 4)) for _ in range(2))
    for weights, optimizer in ((soap_weights, Soap([soap_weights], 0.9)), (adam_weights, Adam([adam_weights], 0.9))):
        for step in range(600):
            optimizer.step({weights: (-1) ** step * noise - 0.01 * signal}, 0.01)
    assert (soap_weights * signal).sum() > 5 * (adam_weights * signal).sum() > 0


@pytest.mark.parametrize(
    "initial",
    [torch.zeros(8, 3), torch.zeros(3, 8).T, torch.zeros(8, 3, dtype=torch.float64)],
    ids=["kernel", "strided", "float64"],
)
def test_adam_matches_torch(initial):
    actual, expected = (nn.Parameter(initial.clone()) for _ in range(2))
    run_steps(actual, Adam([actual], 0.8), make_regression_problem(0), [0.02] * 70)
    run_steps(expected, torch.optim.Adam([expected], betas=(0.8, 0.999)), make_regression_problem(0), [0.02] * 70)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_vector_parameter_matches_adam_with_warm_up():
    inputs, targets = make_regression_problem(0)
    soap_weights, adam_weights = (nn.Parameter(torch.zeros(8)) for _ in range(2))
    run_steps(soap_weights, Soap([soap_weights], 0.8, bias_rate=0.5), (inputs, targets[:, 0]), [0.02] * 70)
    warm_up_rates = [0.01 * min(step / 50, 1) for step in range(1, 71)]
    run_steps(adam_weights, torch.optim.Adam([adam_weights], betas=(0.8, 0.99)), (inputs, targets[:, 0]), warm_up_rates)
    assert soap_weights.tolist() == pytest.approx(adam_weights.tolist(), abs=1e-4)


@pytest.mark.parametrize("shape", [(3, 8), (64, 64), (100, 70)])
def test_soap_kernel_matches_its_tensor_form(shape):
    torch.manual_seed(0)
    # The kernel takes only float32 parameters. Equal gradients give both the same eigenvectors.
    compiled, interpreted = (nn.Parameter(torch.zeros(shape, dtype=dtype)) for dtype in (torch.float32, torch.float64))
    optimizer = Soap([compiled, interpreted], 0.9)
    for _ in range(70):
        gradient = torch.randn(shape)
        optimizer.step({compiled: gradient.numpy(), interpreted: gradient}, 0.01)
    assert compiled.abs().mean() > 1e-3
    torch.testing.assert_close(compiled, interpreted.float(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("optimizer_class", [Adam, Soap])
def test_optimizer_resumes_exactly(optimizer_class):
    uninterrupted, interrupted = (nn.Parameter(torch.zeros(8, 3)) for _ in range(2))
    run_steps(uninterrupted, optimizer_class([uninterrupted], 0.9), make_regression_problem(0), [0.01] * 70)
    run_steps(interrupted, stopped := optimizer_class([interrupted], 0.9), make_regression_problem(0), [0.01] * 30)
    (resumed := optimizer_class([interrupted], 0.9)).load_state_dict(stopped.state_dict())
    run_steps(interrupted, resumed, make_regression_problem(0), [0.01] * 40)
    assert torch.equal(interrupted, uninterrupted)


def test_step_skips_frozen_and_unused_parameters():
    used, unused, frozen = (nn.Parameter(torch.zeros(2, 2), requires_grad) for requires_grad in (True, True, False))
    optimizer = Adam([used, unused, frozen], 0.9)
    optimizer.step({used: torch.ones(2, 2), unused: None, frozen: torch.ones(2, 2)}, 0.1)
    assert [parameter.mean().item() for parameter in (used, unused, frozen)] == pytest.approx([-0.1, 0, 0], abs=1e-6)
    assert [bool(entry) for entry in optimizer.state_dict()] == [True, False, False]


def test_step_follows_replaced_parameter_memory():
    optimizer = Adam([weights := nn.Parameter(torch.zeros(2, 2))], 0.9)
    optimizer.step({weights: torch.ones(2, 2)}, 0.1)
    nn.utils.vector_to_parameters(torch.ones(4), [weights])
    optimizer.step({weights: torch.ones(2, 2)}, 0.1)
    assert weights.flatten().tolist() == pytest.approx([0.9] * 4)


def test_graph_from_before_a_step_is_rejected():
    optimizer = Adam([weights := nn.Parameter(torch.ones(2, 2))], 0.9)
    loss = weights.square().sum()
    optimizer.step({weights: torch.ones(2, 2)}, 0.1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
