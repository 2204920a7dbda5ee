"""A loss of the probability ratio alone needs no autograd, which takes longer than the default network's arithmetic.

With the loss's derivative d in each log r, its gradient is Σ d ∇ log π(a|s).
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from cpid.safe_rl.arrays import Array, Gradients, convert_like
from cpid.safe_rl.networks import apply_network, compute_gradients, convert_inputs
from cpid.safe_rl.policy import Policy
from cpid.safe_rl.updates.interface import Samples


def convert_samples(policy: Policy, samples: Samples) -> Samples:
    """Return `samples` with NumPy arrays for tensors if the policy's network can bypass torch."""
    inputs = samples.observations if policy.mask_size else convert_inputs(policy.net, samples.observations)
    return Samples(inputs, *(convert_like(tensor, inputs) for tensor in samples[1:4]))


def evaluate_log_ratio(policy: Policy, samples: Samples) -> tuple[Array, Callable[[Array], Gradients]]:
    """Return log r at the result of `convert_samples`, and a function from d to the parameters' gradients."""
    if not isinstance(samples.observations, np.ndarray):
        log_ratio = samples.log_ratio(policy)
        return log_ratio.detach(), partial(compute_gradients, policy, log_ratio)
    actions: Array = samples.actions
    outputs, backpropagate_network = apply_network(policy.net, samples.observations)

    def backpropagate(derivatives: Array) -> Gradients:
        output_gradient, gradients = policy.backpropagate_log_probs(outputs, actions, derivatives)
        return gradients | backpropagate_network(output_gradient)

    return policy.compute_log_probs(outputs, actions) - samples.old_log_probs, backpropagate
