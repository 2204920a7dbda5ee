"""Soft actor-critic (Haarnoja et al. 2018) with a multiplier. With bars for the target critics, a′ ∼ π(·|s_{t+n}), and
m = 0 after a terminal step, each gradient step fits both critics to

    y_R = Σ_{i<n} γ^i r_{t+i} + m γ^n (min_j Q̄_Rj(s_{t+n}, a′) − α log π(a′|s_{t+n}))
    y_C = Σ_{i<n} γ^i c_{t+i} + m γ^n  max_j Q̄_Cj(s_{t+n}, a′),

and then the policy minimizes mean[α log π(a|s) − Q_R(s, a) + λ β Q_C(s, a)]. α rises while the entropy is below its
target. λ comes from the cost of fresh steps, as under PPO, and never from the critics or from the replay buffer.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from cpid.control.constraint import Constraint
from cpid.core.components import get_component_metrics
from cpid.core.errors import UserError
from cpid.safe_rl.agent import find_bounded_dimensions, require_finite_networks
from cpid.safe_rl.algorithm import AlgorithmArguments, UpdateMetrics
from cpid.safe_rl.arrays import Array, to_numpy
from cpid.safe_rl.balance import CostBalance, list_beta_columns
from cpid.safe_rl.columns import list_objective_names
from cpid.safe_rl.cost_estimator import EpisodeEstimate
from cpid.safe_rl.networks import Mlp, apply_network, has_kernels, scale_outputs
from cpid.safe_rl.normalizer import Normalizer
from cpid.safe_rl.off_policy.config import SacConfig
from cpid.safe_rl.off_policy.critics import TwinCritics
from cpid.safe_rl.off_policy.policies import create_sac_policy
from cpid.safe_rl.off_policy.replay import ReplayBuffer, Transitions
from cpid.safe_rl.rollout import Rollout
from cpid.safe_rl.schedule import Phase
from cpid.safe_rl.serialization import load_arrays, to_arrays
from cpid.safe_rl.soap import create_optimizer

_MOMENTUM = 0.9
_INITIAL_POLICY_OUTPUT_SCALE = 0.01
_UNIT_SAMPLE_SIZE, _UNIT_DECAY = 512, 0.8
_INITIAL_ALPHA, _MIN_ALPHA = 0.1, 1e-5
"""Relative to the scale of the reward's values."""
_ALPHA_RATE = 0.01


class SoftActorCritic:
    """An `Algorithm` that learns from a replay buffer."""

    def __init__(self, arguments: AlgorithmArguments) -> None:
        config, space, input_size = arguments.config, arguments.action_space, arguments.input_size
        assert isinstance(config, SacConfig)
        self.config, self.device, self.rng = config, arguments.device, arguments.rng
        self.cost_names, objective_count = list(arguments.cost_names), 1 + len(arguments.cost_names)
        torch.default_generator.manual_seed(int(self.rng.integers(2**63)))
        self.policy = create_sac_policy(arguments.create_network, input_size, space, arguments.mask_size)
        if self.policy.state_size:
            raise UserError(f"algo={config.name} cannot train a recurrent network; try algo=pid_lagrangian")
        if isinstance(space, Box) and not find_bounded_dimensions(space).all():
            raise UserError(f"algo={config.name} needs finite bounds on every action, got {space}; bound them")
        scale_outputs(self.policy.to(self.device).eval().net, _INITIAL_POLICY_OUTPUT_SCALE)
        is_discrete = isinstance(space, Discrete)
        self.action_size = int(space.n) if isinstance(space, Discrete) else math.prod(space.shape or ())
        create_critic = partial(Mlp, hidden_sizes=config.hidden_sizes, activation=config.activation)
        self.critics = TwinCritics(create_critic, input_size, self.action_size, is_discrete, objective_count)
        self.target_critics = copy.deepcopy(self.critics.to(self.device)).requires_grad_(False)
        self._critic_vector, self._target_vector = map(TwinCritics.flatten_parameters, self._both_critics)
        self.policy_optimizer = create_optimizer(config.optimiser, self.policy, _MOMENTUM)
        self.critic_optimizer = create_optimizer(config.optimiser, self.critics, _MOMENTUM)
        sizes = input_size + arguments.mask_size, 1 if is_discrete else self.action_size, objective_count
        self.replay_buffer = ReplayBuffer(config.buffer_size, *sizes, arguments.discount, config.n_step)
        self.balance = CostBalance(config, len(self.cost_names))
        self.shifts, self.scales = np.zeros((2, objective_count))
        """The critics' units. The scales are 0 until the first gradient step."""
        self.alpha, self.update_count = 0.0, 0
        self._uses_kernels = has_kernels(self.policy.net) and has_kernels(self.critics.networks[0])

    @property
    def _both_critics(self) -> tuple[TwinCritics, TwinCritics]:
        return self.critics, self.target_critics

    def update(
        self,
        rollout: Rollout,
        constraints: Sequence[Constraint],
        estimate: EpisodeEstimate | None,
        phase: Phase,
        normalizer: Normalizer,
    ) -> UpdateMetrics:
        config, buffer, entropies = self.config, self.replay_buffer, []
        rows = buffer.create_rows(rollout)
        fresh = buffer.read_transitions(rows, np.flatnonzero(rows[:, -1]), normalizer)
        # Q(s, a) is about one duration of a, so the final phase without action repeat only measures the cost.
        if rollout.action_repeat == config.action_repeat:
            buffer.add_rows(rows)
        step_values = rollout.rewards_and_costs[rollout.is_valid]
        norms = step_values.std(0) if len(step_values) else None
        raw_betas, betas = self.balance.update_scales(norms, constraints, estimate)
        critic_metrics = self._measure_critics(fresh)
        if buffer.row_count >= max(config.learning_starts, 1):
            self._update_units(buffer.sample_transitions(_UNIT_SAMPLE_SIZE, self.rng, normalizer), fresh.sums)
            multipliers = betas * [constraint.value for constraint in constraints]
            for _ in range(math.ceil(config.update_ratio * rollout.step_count)):
                batch = buffer.sample_transitions(config.minibatch_size, self.rng, normalizer)
                entropies += self.take_gradient_step(batch, multipliers, phase)
        require_finite_networks(self.policy, self.critics)
        metrics = {
            "entropy": np.mean(entropies) if entropies else None,
            "alpha": self.alpha,
            "step_size": config.learning_rate * phase.policy_learning_rate_scale,
        }
        by_constraint = list_beta_columns(raw_betas, betas)
        return UpdateMetrics(by_constraint, [metrics, critic_metrics, get_component_metrics(self.policy.net)])

    def take_gradient_step(self, batch: Transitions, multipliers: np.ndarray, phase: Phase) -> list[float]:
        """Update the critics, and at its interval the policy. Return the policy's entropy if it was updated."""
        config, batch = self.config, Transitions(*map(self._convert_array, batch))
        gradients, _ = self.critics.compute_gradients(batch.inputs, batch.actions, self.compute_targets(batch))
        self.critic_optimizer.step(gradients, config.critic_learning_rate * phase.critic_learning_rate_scale)
        self._target_vector.lerp_(self._critic_vector, config.polyak_rate)
        self.update_count += 1
        if self.update_count % config.policy_interval:
            return []
        # Dividing by the weights' sum keeps the gradient's size steady, as 1 + λ does under PPO.
        weights = np.r_[1.0, -multipliers] * self.scales
        total = float(abs(weights).sum())
        outputs, backpropagate = self._apply_policy(batch.inputs)
        # The twins take turns. Their pessimistic value would keep the policy from actions that they are unsure of.
        twin = self.update_count // config.policy_interval % 2
        arguments = self.critics, twin, self._convert_array(weights / total), self.alpha / total, self.rng
        gradient, entropy = self.policy.differentiate_loss(outputs, batch.inputs, *arguments)
        self.policy_optimizer.step(backpropagate(gradient), config.learning_rate * phase.policy_learning_rate_scale)
        target = config.final_entropy + (config.initial_entropy - config.final_entropy) * phase.progress_remaining
        error = self.policy.compute_entropy_error(entropy, target, batch.inputs, self.action_size)
        self.alpha = max(
            self.alpha * math.exp(_ALPHA_RATE * min(max(error, -1), 1)), _MIN_ALPHA * float(self.scales[0])
        )
        return [entropy]

    def compute_targets(self, batch: Transitions, critics: TwinCritics | None = None) -> Array:
        """Return y in the critics' units, as (sample, objective), from the target critics by default."""
        outputs, _ = self._apply_policy(batch.next_inputs)
        arguments = batch.next_inputs, critics or self.target_critics, self.rng
        values, entropies = self.policy.estimate_values(outputs, *arguments)
        values[:, 0] += float(self.alpha / self.scales[0]) * entropies
        shifts, scales = map(self._convert_array, (self.shifts, self.scales))
        return (batch.sums - (1 - batch.discounts) * shifts) / scales + batch.discounts * values

    def _apply_policy(self, inputs: Array) -> tuple[Array, Any]:
        outputs, backpropagate = apply_network(self.policy.net, self.policy.drop_masks(inputs))
        return self.policy.apply_masks(outputs, inputs), backpropagate

    def _convert_array(self, array: np.ndarray) -> Array:
        array = np.asarray(array, np.float32)
        return array if self._uses_kernels else torch.as_tensor(array, device=self.device)

    def _update_units(self, sample: Transitions, fresh_sums: np.ndarray) -> None:
        """Follow the targets' mean and spread (van Hasselt et al. 2016), and remove the values' mean error."""
        if is_first := not self.scales.any():
            targets, errors = sample.sums.astype(float), np.zeros_like(sample.sums)
        else:
            targets, errors = self._compute_errors(sample, self.target_critics)
        decay = 0.0 if is_first else _UNIT_DECAY
        shifts = decay * self.shifts + (1 - decay) * targets.mean(0)
        scales = decay * self.scales + (1 - decay) * (targets.std(0) + 0.01 * abs(targets.mean(0)))
        # The sample may miss the first of a rare cost.
        scales = np.maximum(scales, 0.1 * abs(fresh_sums).max(0, initial=1e-11))
        if is_first:
            self.alpha = _INITIAL_ALPHA * float(scales[0])
        for critics in () if is_first else self._both_critics:
            critics.transform_outputs(self.scales / scales, (self.shifts - shifts) / scales)
        # The values' common level may have to move by many times their spread, which gradient steps do slowly.
        self.shifts, self.scales = shifts - errors.mean(0), scales

    def _compute_errors(self, transitions: Transitions, target_critics: TwinCritics) -> tuple[np.ndarray, np.ndarray]:
        """Return y and Q − y, in the env's units."""
        batch = Transitions(*map(self._convert_array, transitions))
        targets = self.compute_targets(batch, target_critics)
        _, errors = self.critics.compute_gradients(batch.inputs, batch.actions, targets)
        return self.shifts + self.scales * to_numpy(targets), self.scales * to_numpy(errors)

    def _measure_critics(self, fresh: Transitions) -> dict[str, float | None]:
        """Return each critic's squared error and bias on steps that it has not learned from.

        A constant bias b gives an error of b (1 − m γ^n). Over a whole episode the bootstrapped terms cancel, so this
        is the mean value less the measured discounted sum.
        """
        names = list_objective_names(self.cost_names)
        losses = biases = [None] * len(names)
        if self.scales.any() and len(fresh.sums):
            _, errors = self._compute_errors(fresh, self.critics)
            losses, weight = np.square(errors).mean(0).tolist(), (1 - fresh.discounts).sum()
            biases = (errors.sum(0) / weight).tolist() if weight else biases
        metrics: dict[str, float | None] = {}
        for (objective, suffix), loss, bias in zip(names, losses, biases, strict=True):
            metrics |= {f"{objective}_critic_loss{suffix}": loss, f"{objective}_critic_bias{suffix}": bias}
        return metrics

    def get_critic_weights(self) -> dict[str, Any]:
        return to_arrays(self.critics) | {"shifts": self.shifts, "scales": self.scales, "alpha": np.array(self.alpha)}

    def load_critic_weights(self, weights: Mapping[str, Any], cost_names: Sequence[str]) -> None:
        """All objectives share one network, so it is loaded only from an off-policy run with the same costs."""
        own = self.get_critic_weights()
        is_compatible = all(key in weights and weights[key].shape == array.shape for key, array in own.items())
        if is_compatible and list(cost_names) == self.cost_names:
            for critics in self._both_critics:
                load_arrays(critics, {key: weights[key] for key in critics.state_dict()})
            self.shifts, self.scales, self.alpha = weights["shifts"], weights["scales"], float(weights["alpha"])

    def state_dict(self) -> dict[str, Any]:
        return {
            "target_critics": to_arrays(self.target_critics),
            "policy_optimizer": self.policy_optimizer.state_dict(),
            "critic_optimizer": self.critic_optimizer.state_dict(),
            "replay_buffer": self.replay_buffer.state_dict(),
            "balance_norms": self.balance.norms,
            "update_count": self.update_count,
            "rng": self.rng.bit_generator.state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_arrays(self.target_critics, state["target_critics"])
        self.policy_optimizer.load_state_dict(state["policy_optimizer"])
        self.critic_optimizer.load_state_dict(state["critic_optimizer"])
        self.replay_buffer.load_state_dict(state["replay_buffer"])
        self.balance.norms, self.update_count = state["balance_norms"], state["update_count"]
        self.rng.bit_generator.state = state["rng"]
