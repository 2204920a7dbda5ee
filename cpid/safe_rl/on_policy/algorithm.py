"""An on-policy iteration. In `OnPolicyAlgorithm.update`:

1. estimate the advantages of reward and of cost, each with its own critic;
2. let the update rule move the policy;
3. fit the critics, which does not depend on step 2 and may run beside it.

A multiplier rule with a `weight` method is asked for λ at every gradient step, with the cost that the policy is
predicted to have by then. With μ the policy that collected the batch, T the episode's length and A_C centered,

    Ĵ(θ) = J_k + g T mean[(π_θ / μ − 1) A_C].
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cpid.control.constraint import Constraint
from cpid.core.components import get_component_metrics, pack_state, unpack_state
from cpid.core.errors import UserError
from cpid.safe_rl import losses
from cpid.safe_rl.agent import require_finite, require_finite_networks
from cpid.safe_rl.algorithm import AlgorithmArguments, UpdateMetrics
from cpid.safe_rl.arrays import get_namespace
from cpid.safe_rl.balance import CostBalance, list_beta_columns
from cpid.safe_rl.columns import list_objective_names
from cpid.safe_rl.config import LagrangianConfig
from cpid.safe_rl.cost_estimator import EpisodeEstimate
from cpid.safe_rl.networks import Critic, scale_outputs
from cpid.safe_rl.normalizer import Normalizer
from cpid.safe_rl.on_policy.config import MinibatchConfig, OnPolicyConfig, TrustRegionConfig
from cpid.safe_rl.on_policy.critics import CHUNK_SIZE, CriticEstimates, CriticSet, apply_in_chunks
from cpid.safe_rl.on_policy.kl_limit import KlLimiter
from cpid.safe_rl.policy import create_policy
from cpid.safe_rl.rollout import Rollout
from cpid.safe_rl.schedule import Phase
from cpid.safe_rl.sequences import SequenceLayout, Sequences, select_inputs, unroll_network
from cpid.safe_rl.soap import create_optimizer
from cpid.safe_rl.updates.interface import MinibatchOptimizer, Samples, Update
from cpid.safe_rl.updates.log_ratio import convert_samples, evaluate_log_ratio
from cpid.safe_rl.updates.trajectories import create_trajectories

# On the samples that it trains on, the prediction is biased low, and the cost would settle above the limit.
_PREDICTION_HOLDOUT_FRACTION = 0.2
_INITIAL_POLICY_OUTPUT_SCALE = 0.01
_CRITIC_MOMENTUM = 0.9


class OnPolicyAlgorithm:
    """An `Algorithm` with a critic for the reward and for each cost, whose policy an update rule moves."""

    replay_buffer = None

    def __init__(self, arguments: AlgorithmArguments) -> None:
        config, create_network, input_size = arguments.config, arguments.create_network, arguments.input_size
        assert isinstance(config, OnPolicyConfig)
        self.config, self.discount, self.device, self.rng = config, arguments.discount, arguments.device, arguments.rng
        self.lagrangian_config = config if isinstance(config, LagrangianConfig) else None
        self.cost_names, self.rule_name = list(arguments.cost_names), str(arguments.custom_update_rule)
        custom_rule = arguments.custom_update_rule
        self.rule = custom_rule.build_component(["improve"]) if custom_rule else config.create_update_rule()
        # A user's rule may write to the observations that the critics read.
        self.executor = None if custom_rule else arguments.executor
        torch.default_generator.manual_seed(int(self.rng.integers(2**63)))
        # A probability ratio needs the same function twice, so dropout and the like stay off.
        options = arguments.action_space, config.initial_log_std, arguments.mask_size
        self.policy = create_policy(create_network, input_size, *options).to(self.device).eval()
        if custom_rule and self.policy.state_size and not getattr(self.rule, "supports_sequences", False):
            raise UserError(
                f"the {custom_rule} cannot train a recurrent network, because it does not declare "
                "supports_sequences = True; docs/own-parts.md says what that requires"
            )
        scale_outputs(self.policy.net, _INITIAL_POLICY_OUTPUT_SCALE)
        input_size += self.policy.previous_action_size
        self.critics = CriticSet(create_network, input_size, self.cost_names, self.device)
        self.policy_optimizer = create_optimizer(config.optimiser, self.policy, config.momentum, config.bias_rate)
        self.critic_optimizer = create_optimizer(config.optimiser, self.critics.modules, _CRITIC_MOMENTUM)
        self.balance = CostBalance(config, len(self.cost_names))

    def update(
        self,
        rollout: Rollout,
        constraints: Sequence[Constraint],
        estimate: EpisodeEstimate | None,
        phase: Phase,
        normalizer: Normalizer,
    ) -> UpdateMetrics:
        config, layout = self.config, self._create_layout(rollout)
        valid = layout.sample_indices if layout else rollout.valid_indices
        inputs = self._split_sequences(rollout, layout) if layout else self._flatten_steps(rollout.inputs[:-1])[valid]
        actions, indices = self._flatten_steps(rollout.actions)[valid], self._to_tensor(np.arange(rollout.done.size))
        critic_estimates = self.evaluate_critics(rollout, layout, phase.batch_growth)
        raw_advantages, returns = self._flatten_estimates(critic_estimates)[:, :, valid]
        mean_errors = raw_advantages.mean(dim=1)
        targets = list(map(Critic.standardize_targets, self.critics.critics, returns, mean_errors, strict=True))
        is_raw = config.advantages == "raw"
        advantages = raw_advantages.clone() if is_raw else losses.standardize_advantages(raw_advantages)
        advantages[0] *= config.reward_scale

        with torch.set_grad_enabled(self.balance.is_enabled):
            differentiable_log_probs = self.policy.compute_log_probs(apply_in_chunks(self.policy, inputs), actions)
        log_probs = differentiable_log_probs.detach()
        behavior_samples = Samples(inputs, actions, self._to_tensor(rollout.log_probs)[valid], raw_advantages)
        weights = losses.compute_importance_weights(log_probs - behavior_samples.old_log_probs)
        samples = Samples(inputs, actions, log_probs, advantages * weights, indices[valid])
        norms = self._compute_gradient_norms(differentiable_log_probs, samples.advantages)
        raw_betas, betas = self.balance.update_scales(norms, constraints, estimate)
        del differentiable_log_probs  # Its graph holds the activations of the whole batch.
        samples, get_lambdas = self._prepare_multipliers(samples, behavior_samples, constraints, estimate)
        row_length = layout.length if layout else 1
        optimizer = self._create_minibatch_optimizer(rollout.action_repeat * row_length, phase)
        update = Update(
            self.policy,
            samples,
            costs=estimate and estimate.totals[1:].tolist(),
            limits=[constraint.target for constraint in constraints],
            episode_length=estimate and estimate.length,
            balances=log_probs.new_tensor(betas),
            lambdas=get_lambdas,
            discount=self.discount**rollout.action_repeat,
            gae_lambda=config.gae_lambda**rollout.action_repeat,
            optimizer=optimizer,
            decay=phase.policy_learning_rate_scale,
            critics=self.critics.critics,
            create_rollout=partial(create_trajectories, rollout, *critic_estimates[:2], self.device),
        )
        critic_inputs = critic_estimates.sequences or [self.critics.convert_inputs(inputs)]  # type: ignore[arg-type]
        with self._fit_critics_meanwhile(critic_inputs, targets, row_length, phase):
            limited_kl = self._improve_policy(update, row_length)
        require_finite_networks(self.policy, self.critics.modules)
        by_constraint = list_beta_columns(raw_betas, betas)
        row_count = min(len(samples.observations), math.ceil(CHUNK_SIZE / row_length))
        subset = samples.select_rows(torch.arange(row_count, device=self.device))
        return UpdateMetrics(
            by_constraint, self._compute_metrics(subset, raw_advantages, returns, optimizer, limited_kl)
        )

    def _create_layout(self, rollout: Rollout) -> SequenceLayout | None:
        if not self.policy.state_size:
            return None
        episode_starts = self._to_tensor(rollout.episode_steps == 0)
        return SequenceLayout(episode_starts, rollout.is_valid, self.config.sequence_length)

    @torch.no_grad()
    def _split_sequences(self, rollout: Rollout, layout: SequenceLayout) -> Sequences:
        """A sequence within the rollout starts from the state that the current policy would have there."""
        inputs, initial_states = self._to_tensor(rollout.inputs[:-1]), self._to_tensor(rollout.initial_states)
        arguments = self.policy.drop_masks(inputs), initial_states, layout.episode_starts
        states = unroll_network(self.policy.net, *arguments)[1] if layout.chunk_count > 1 else None
        return layout.split_inputs(inputs, initial_states, states)

    def _improve_policy(self, update: Update, row_length: int) -> float | None:
        """Apply the update rule. Return the KL divergence if `algo.max_kl` shortened its step."""
        if not (max_kl := isinstance(self.config, MinibatchConfig) and self.config.max_kl):
            self.rule.improve(update)
            return None
        inputs = update.samples.observations
        stride = math.ceil(len(inputs) * row_length / CHUNK_SIZE) or 1
        subset, _ = select_inputs(inputs, torch.arange(0, len(inputs), stride, device=self.device))
        limiter = KlLimiter(self.policy, subset)
        self.rule.improve(update)
        return limiter.shorten_step(max_kl)

    def _create_minibatch_optimizer(self, steps_per_row: int, phase: Phase) -> MinibatchOptimizer:
        """A row of the samples is one action, or one sequence."""
        scale = phase.policy_learning_rate_scale
        if isinstance(config := self.config, MinibatchConfig):
            size, epochs = math.ceil(phase.batch_growth * config.minibatch_size / steps_per_row), config.policy_passes
            return MinibatchOptimizer(self.policy_optimizer, self.rng, size, epochs, config.learning_rate * scale)
        # A second-order rule takes no such steps. Its logged step size is the radius of its trust region.
        assert isinstance(config, TrustRegionConfig)
        return MinibatchOptimizer(self.policy_optimizer, self.rng, 1, 0, config.kl_limit * scale)

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.device)

    def _flatten_steps(self, array: np.ndarray) -> Tensor:
        return self._to_tensor(array).flatten(0, 1)

    def evaluate_critics(
        self, rollout: Rollout, layout: SequenceLayout | None = None, batch_growth: float = 1.0
    ) -> CriticEstimates:
        # A long trace would blame a rare cost on many unrelated actions, and few such costs cannot average that out.
        exponents = rollout.action_repeat * np.r_[1.0, [batch_growth] * len(self.cost_names)]
        return self.critics.evaluate_rollout(rollout, layout, self.discount, self.config.gae_lambda**exponents)

    def _flatten_estimates(self, estimates: CriticEstimates) -> Tensor:
        """Return the advantages and then the returns, each as (objective, sample)."""
        stacked = np.stack([estimates.advantages, estimates.advantages + estimates.values])
        return self._to_tensor(stacked.reshape(2, -1, stacked.shape[-1]).mT.astype(np.float32, order="C"))

    def _compute_gradient_norms(self, log_probs: Tensor, advantages: Tensor) -> np.ndarray | None:
        parameters = [parameter for parameter in self.policy.parameters() if parameter.requires_grad]
        return losses.compute_gradient_norms(log_probs, advantages, parameters) if self.balance.is_enabled else None

    def _prepare_multipliers(
        self,
        samples: Samples,
        behavior_samples: Samples,
        constraints: Sequence[Constraint],
        estimate: EpisodeEstimate | None,
    ) -> tuple[Samples, Callable[[], Tensor]]:
        """Return the samples to train on, and a function that gives each λ."""
        holdout_count = int(_PREDICTION_HOLDOUT_FRACTION * len(samples.observations))
        if not (estimate and holdout_count and any(constraint.is_predictive for constraint in constraints)):
            lambdas = samples.old_log_probs.new_tensor([constraint.value for constraint in constraints])
            return samples, lambda: lambdas
        permutation = self._to_tensor(self.rng.permutation(len(samples.observations)))
        holdout = convert_samples(self.policy, behavior_samples.select_rows(permutation[:holdout_count]))
        sensitivities = holdout.advantages[1:] - holdout.advantages[1:].mean(1)[:, None]
        assert self.lagrangian_config
        sensitivities *= self.lagrangian_config.prediction_gain * estimate.length / len(holdout.actions)

        @torch.no_grad()
        def predict_lambdas() -> Tensor:
            log_ratio, _ = evaluate_log_ratio(self.policy, holdout)
            costs = estimate.totals[1:] + (sensitivities * get_namespace(log_ratio).expm1(log_ratio)).sum(1).tolist()
            require_finite(costs, "the predicted cost")
            lambdas = map(Constraint.predict_multiplier, constraints, costs.tolist(), strict=True)
            return samples.old_log_probs.new_tensor(list(lambdas))

        return samples.select_rows(permutation[holdout_count:]), predict_lambdas

    @contextmanager
    def _fit_critics_meanwhile(
        self, batches: list[Any], targets: list[Tensor], row_length: int, phase: Phase
    ) -> Iterator[None]:
        """Fit the critics on another thread during the block if there is one, and otherwise after it."""
        size, epochs = math.ceil(self.config.critic_minibatch_size / row_length), self.config.critic_passes
        learning_rate = self.config.critic_learning_rate * phase.critic_learning_rate_scale
        optimizer = MinibatchOptimizer(self.critic_optimizer, self.rng, size, epochs, learning_rate)
        # The block draws from the same generator, so the minibatches are drawn first.
        arguments = optimizer, batches, targets, list(optimizer.iterate_indices(batches[0]))
        # A user's networks may share parameters with the policy.
        if not (self.executor and (isinstance(batches[0], np.ndarray) or self.config.lstm_size)):
            yield
            self.critics.fit_targets(*arguments)
            return
        fit = self.executor.submit(self.critics.fit_targets, *arguments)
        try:
            yield
        finally:
            fit.result()

    @torch.no_grad()
    def _compute_metrics(
        self,
        subset: Samples,
        advantages: Tensor,
        returns: Tensor,
        optimizer: MinibatchOptimizer,
        limited_kl: float | None,
    ) -> list[dict[str, Any]]:
        rule_terms = get_component_metrics(self.rule)
        outputs = self.policy(subset.observations)
        log_ratio = self.policy.compute_log_probs(outputs, subset.actions) - subset.old_log_probs
        metrics = {
            "kl": rule_terms.pop("kl", losses.estimate_kl(log_ratio).item()),
            "action_std": self.policy.get_action_std(),
            "entropy": self.policy.create_distribution(outputs).entropy().mean().item(),
            "step_size": optimizer.learning_rate,
        }
        if limited_kl is not None:
            metrics["kl"] = limited_kl
        names = list_objective_names(self.cost_names)
        critic_metrics = losses.compute_critic_metrics(advantages, returns)
        for (objective, suffix), loss, explained in zip(names, *critic_metrics, strict=True):
            metrics |= {f"{objective}_critic_loss{suffix}": loss, f"{objective}_explained_variance{suffix}": explained}
        return [metrics, rule_terms, get_component_metrics(self.policy.net)]

    def get_critic_weights(self) -> dict[str, Any]:
        return self.critics.get_weights()

    def load_critic_weights(self, weights: Mapping[str, Any], cost_names: Sequence[str]) -> None:
        self.critics.load_weights(weights, cost_names)

    def state_dict(self) -> dict[str, Any]:
        return {
            "policy_optimizer": self.policy_optimizer.state_dict(),
            "critic_optimizer": self.critic_optimizer.state_dict(),
            "update_rule": pack_state(self.rule, self.rule_name),
            "gradient_norms": self.balance.norms,
            "critic_states": self.critics.states,
            "rng": self.rng.bit_generator.state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.policy_optimizer.load_state_dict(state["policy_optimizer"])
        self.critic_optimizer.load_state_dict(state["critic_optimizer"])
        self.rule.load_state_dict(unpack_state(state["update_rule"]))  # type: ignore[union-attr]
        self.balance.norms, self.rng.bit_generator.state = state["gradient_norms"], state["rng"]
        self.critics.states = state["critic_states"]
