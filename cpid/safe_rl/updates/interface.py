"""What an update rule receives. docs/own-parts.md shows how to write one."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from cpid.safe_rl import losses
from cpid.safe_rl.adam import Adam
from cpid.safe_rl.arrays import Array, Gradients, convert_like, get_namespace, select_indices
from cpid.safe_rl.networks import Critic
from cpid.safe_rl.policy import Policy
from cpid.safe_rl.sequences import select_inputs
from cpid.safe_rl.updates.trajectories import Trajectories


class Samples(NamedTuple):
    """A batch or a minibatch, flattened over time and envs."""

    observations: Any
    """Normalized, as a tensor of (sample, input). For a recurrent policy they are `Sequences`."""
    actions: Tensor
    """As (sample, action), or (sample,) for Discrete actions."""
    old_log_probs: Tensor
    """log π(a|s) of the policy as it was when this update began."""
    advantages: Tensor
    """As (objective, sample): the reward's, then each cost's. They include the importance weights of a lagged batch."""
    indices: Any = None
    """Of each sample in the rollout, once its time and env axes are flattened."""

    def select_rows(self, indices: Tensor) -> Samples:
        """Return the samples at `indices`, or under a recurrent policy, those of the sequences at `indices`."""
        observations, rows = select_inputs(self.observations, indices)
        actions, log_probs = select_indices(self.actions, rows), select_indices(self.old_log_probs, rows)
        rollout_indices = None if self.indices is None else select_indices(self.indices, rows)
        return Samples(observations, actions, log_probs, select_indices(self.advantages, rows, 1), rollout_indices)

    def log_ratio(self, policy: Policy) -> Tensor:
        """Return log π(a|s) − `old_log_probs` under `policy`, as (sample,), with its gradient."""
        return policy.compute_log_probs(policy(self.observations), self.actions) - self.old_log_probs


@dataclass
class MinibatchOptimizer:
    """An optimizer with this iteration's learning rate, and the shuffled minibatches that it steps on."""

    optimizer: Adam
    rng: np.random.Generator
    minibatch_size: int
    epochs: int
    learning_rate: float

    def iterate_indices(self, samples: Array) -> Iterator[Array]:
        """Yield the indices of each minibatch of `samples`, as the same kind of array."""
        for _ in range(self.epochs):
            permutation = self.rng.permutation(len(samples))
            for indices in np.array_split(permutation, math.ceil(len(samples) / self.minibatch_size)):
                yield get_namespace(samples).asarray(indices, device=samples.device)

    def step(self, gradients: Gradients) -> None:
        self.optimizer.step(gradients, self.learning_rate)


@dataclass
class Update:
    """One iteration's policy, samples and constraints."""

    policy: Policy
    samples: Samples
    costs: list[float] | None
    """Each constraint's episode cost J_k, or None while there is no estimate."""
    limits: list[float]
    """Each constraint's limit d, less `algo.margin` and calibration's margin."""
    episode_length: float | None
    """T in actions, which are fewer than env steps under action repeat. The two discounts are per action too."""
    balances: Tensor
    """Each constraint's β."""
    lambdas: Callable[[], Tensor]
    """Returns each constraint's λ. That of a multiplier rule with `weight` changes with the policy."""
    discount: float
    gae_lambda: float
    optimizer: MinibatchOptimizer
    decay: float
    """The schedule's factor on the policy's learning rate. `descend` has applied it already."""
    critics: Sequence[Critic]
    """The reward's, then each cost's. cpid fits them after `improve`."""
    create_rollout: Callable[[], Trajectories]

    @cached_property
    def rollout(self) -> Trajectories:
        """The batch by time and env."""
        return self.create_rollout()

    def minibatches(self) -> Iterator[Samples]:
        """Yield shuffled minibatches of `algo.minibatch_size`, for `algo.policy_passes` epochs."""
        return map(self.samples.select_rows, self.optimizer.iterate_indices(self.samples.observations))

    def penalised(self, samples: Samples) -> Tensor:
        """Return the Lagrangian's advantage of `samples`, (A − Σ λ β A_C) / (1 + Σ λ), as (sample,)."""
        lambdas, balances = (convert_like(tensor, samples.advantages) for tensor in (self.lambdas(), self.balances))
        return losses.compute_lagrangian_advantage(samples.advantages, lambdas, balances)

    def weighted_cost(self, samples: Samples) -> Tensor:
        """Return Σ λ β A_C of `samples`, as (sample,)."""
        return (self.lambdas() * self.balances) @ samples.advantages[1:]

    def excesses(self) -> list[float]:
        """Return each (J_k − d) / T, which is on the scale of a mean advantage, or [] without an estimate."""
        pairs = zip(self.costs or (), self.limits, strict=False)
        return [(cost - limit) / (self.episode_length or 1) for cost, limit in pairs]

    def descend(self, loss: Tensor) -> None:
        """Take one step on the scalar `loss` with the policy's optimizer, whose state cpid saves."""
        parameters = self.optimizer.optimizer.parameters
        for parameter in parameters:
            parameter.grad = None
        loss.backward()
        self.optimizer.step({parameter: parameter.grad for parameter in parameters})
