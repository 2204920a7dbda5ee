"""What the second-order rules share. With H the Fisher matrix, a step x costs ½ xᵀHx of KL divergence.

`TrustRegion` gives H⁻¹g by conjugate gradient, and a backtracking line search.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import kl_divergence

from cpid.safe_rl.sequences import select_inputs
from cpid.safe_rl.updates.interface import Update

_MAX_BACKTRACKS, _BACKTRACK_RATIO = 15, 0.8


def solve_conjugate_gradient(product: Callable[[Tensor], Tensor], target: Tensor, iterations: int) -> Tensor:
    """Return x with `product`(x) ≈ `target`, for a symmetric and positive definite product."""
    solution, residual, direction = torch.zeros_like(target), target, target
    initial_squared_norm = squared_norm = residual @ residual
    for _ in range(iterations):
        if squared_norm <= 1e-12 * initial_squared_norm:
            break
        matrix_product = product(direction)
        step_size = squared_norm / (direction @ matrix_product)
        solution, residual = solution + step_size * direction, residual - step_size * matrix_product
        squared_norm, previous_squared_norm = residual @ residual, squared_norm
        direction = residual + squared_norm / previous_squared_norm * direction
    return solution


class TrustRegion:
    """The policies within `kl_limit` of `update.policy`, by a Fisher matrix from `fisher_samples` observations."""

    def __init__(
        self, update: Update, kl_limit: float, cg_iterations: int, damping: float, fisher_samples: int
    ) -> None:
        self.policy, self.samples = update.policy, update.samples
        self.kl_limit, self.cg_iterations, self.damping = kl_limit, cg_iterations, damping
        self.parameters = [parameter for parameter in self.policy.parameters() if parameter.requires_grad]
        # The samples are in order of time and then of env, so a stride could select only some of the envs.
        row_count, device = len(self.samples.observations), self.samples.old_log_probs.device
        fisher_rows = math.ceil(fisher_samples * row_count / len(self.samples.old_log_probs))
        indices = torch.as_tensor(update.optimizer.rng.permutation(row_count)[:fisher_rows], device=device)
        self.observations, _ = select_inputs(self.samples.observations, indices)
        self.outputs = self.policy(self.observations)
        with torch.no_grad():
            self.old_distribution = self.policy.create_distribution(self.outputs.detach())
        self.detached_outputs = self.outputs.detach().requires_grad_()
        kl = kl_divergence(self.old_distribution, self.policy.create_distribution(self.detached_outputs)).mean()
        (self.output_gradient,) = torch.autograd.grad(kl, self.detached_outputs, create_graph=True)
        self.log_std_gradient = self.compute_gradient(kl, create_graph=True)
        # Jᵀu is linear in u, so its derivative in u multiplies by J.
        self.cotangent = torch.zeros_like(self.outputs, requires_grad=True)
        self.vector_jacobian_product = self.compute_gradient((self.outputs * self.cotangent).sum(), create_graph=True)

    def compute_kl(self) -> Tensor:
        return kl_divergence(self.old_distribution, self.policy.distribution(self.observations)).mean()

    def compute_surrogates(self, advantages: Tensor) -> Tensor:
        """Return mean[(π/π_k − 1) A] for each row of `advantages`."""
        return advantages @ self.samples.log_ratio(self.policy).expm1() / advantages.shape[-1]

    def compute_gradient(self, value: Tensor, create_graph: bool = False) -> Tensor:
        gradients = torch.autograd.grad(value, self.parameters, None, True, create_graph, materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients])

    def multiply_by_fisher(self, vector: Tensor) -> Tensor:
        """Return JᵀMJv, plus the action noise's part, with J the outputs' Jacobian and M their own Fisher matrix.

        Differentiating the KL divergence twice gives the same, but spends a third of its time on terms that are zero.
        """
        (jacobian_product,) = torch.autograd.grad(
            self.vector_jacobian_product, self.cotangent, vector, retain_graph=True
        )
        (weighted_outputs,) = torch.autograd.grad(
            self.output_gradient, self.detached_outputs, jacobian_product, retain_graph=True
        )
        return (
            self.compute_gradient((self.outputs * weighted_outputs).sum() + self.log_std_gradient @ vector)
            + self.damping * vector
        )

    def solve_natural_gradient(self, gradient: Tensor) -> Tensor:
        return solve_conjugate_gradient(self.multiply_by_fisher, gradient, self.cg_iterations)

    @torch.no_grad()
    def run_line_search(self, step: Tensor, is_acceptable: Callable[[], bool]) -> float:
        """Apply the largest fraction of `step` that is within the region and acceptable, and return that fraction."""
        old_values = [parameter.clone() for parameter in self.parameters]
        chunks = step.split([value.numel() for value in old_values])
        for fraction in [*(_BACKTRACK_RATIO**power for power in range(_MAX_BACKTRACKS)), 0.0]:
            for parameter, old_value, chunk in zip(self.parameters, old_values, chunks, strict=True):
                parameter.copy_(old_value + fraction * chunk.view_as(old_value) if fraction else old_value)
            if fraction and self.compute_kl() <= self.kl_limit and is_acceptable():
                break
        return fraction


def compute_step_scale(kl_limit: float, curvature: float) -> float:
    """Return the multiple of x whose KL divergence is `kl_limit`, where `curvature` is xᵀHx."""
    return math.sqrt(2 * kl_limit / curvature) if curvature > 0 else 0.0
