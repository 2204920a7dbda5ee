"""Collects rollouts from a vector env."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from cpid.envs.batched import BatchedEnv
from cpid.envs.custom_vector import CustomVectorEnv
from cpid.safe_rl.agent import Agent, require_finite
from cpid.safe_rl.env_factory import reset_with_new_seeds
from cpid.safe_rl.rollout import Rollout

# Observations a few steps apart are so correlated that the normalizer loses nothing by skipping some.
_NORMALIZER_STRIDE = 4


class Collector:
    """Steps `env`, reads the costs under `cost_keys` of its info, and resets its finished episodes."""

    def __init__(self, env: BatchedEnv, cost_keys: Sequence[str], rng: np.random.Generator) -> None:
        self.env, self.cost_keys, self.rng = env, cost_keys, rng
        self.custom_env = env if isinstance(env, CustomVectorEnv) else None
        self.max_step_costs = np.zeros(len(cost_keys))
        self.episode_count = 0
        """Of the episodes that have ended, over all envs."""
        self._reset_envs()

    def _reset_envs(self) -> None:
        self.observations = reset_with_new_seeds(self.env, self.rng)
        self.episode_steps = np.zeros(self.env.num_envs, dtype=np.int64)
        self.accumulated_costs = np.zeros((self.env.num_envs, len(self.cost_keys)))
        self.states: np.ndarray | None = None
        """The agent's recurrent states, from its first action on."""
        self._schedule_forced_resets(self.env.time_limit)

    def _schedule_forced_resets(self, episode_length: float) -> None:
        """Reset the running episodes at evenly spaced steps, so that every later batch covers all of an episode."""
        is_supported = not self.custom_env or self.custom_env.supports_forced_reset
        fractions = np.arange(1, self.env.num_envs + 1) / self.env.num_envs * is_supported
        remaining_steps = (episode_length - self.episode_steps).clip(min=0)
        self.forced_reset_steps = self.episode_steps + np.ceil(fractions * remaining_steps).astype(np.int64)

    def stagger_episodes(self, episode_length: float) -> None:
        """Stagger by the measured `episode_length`, if the time limit was too loose to do so, or absent."""
        if not 0 < self.env.time_limit < 2 * episode_length:
            self._schedule_forced_resets(episode_length)

    def collect(
        self, agent: Agent, action_count: int, action_repeat: int = 1, update_normalizer: bool = False
    ) -> Rollout:
        """Take `action_count` actions in every env. The agent's normalizer is updated only after the last."""
        shape = action_count, self.env.num_envs
        states = self.states = agent.create_states(shape[1]) if self.states is None else self.states
        initial_states, info_values = (
            states[:, : agent.policy.state_size].copy(),
            np.zeros((*shape, len(self.env.info_keys))),
        )
        final_observations = [self.observations[:0]]
        observations = np.empty((action_count + 1, *self.observations.shape))
        inputs = np.empty((*observations.shape[:2], agent.input_size), np.float32)
        accumulated_costs, running_costs = np.empty((*shape, len(self.cost_keys))), self.accumulated_costs
        rewards_and_costs, episode_steps = np.empty((*shape, 1 + len(self.cost_keys))), np.empty(shape, np.int64)
        terminated, done, episode_boundary, is_autoreset_step = np.zeros((4, *shape), bool)
        actions, outputs, final_inputs, skipped_steps = [], [], [inputs[0, :0]], 0
        step_env = partial(self.env.hold, steps=action_repeat) if action_repeat > 1 else self.env.step
        has_forced_resets = self.forced_reset_steps.any()
        for t in range(action_count):
            if states.size:
                states[self.episode_steps == 0] = 0.0
            step = agent.act(self.observations, self.rng, running_costs, self.env.action_masks, states)
            if not np.isfinite(step.outputs).all():
                require_finite(self.observations, "the env's observations")
                require_finite(step.outputs, "the policy's actions")
            observations[t], inputs[t], episode_steps[t] = self.observations, step.inputs, self.episode_steps
            actions.append(step.actions)
            outputs.append(step.outputs)
            self.observations, rewards_and_costs[t, :, 0], terminated[t], truncated, info = step_env(step.env_actions)
            for column, key in enumerate(self.cost_keys, 1):
                rewards_and_costs[t, :, column] = info[key]
            if info_values.size:
                info_values[t] = info["info_values"]
            running_costs += rewards_and_costs[t, :, 1:]
            accumulated_costs[t] = running_costs
            if self.custom_env:
                is_autoreset_step[t] = self.custom_env.is_autoreset_step
            self.episode_steps += info["steps"] if action_repeat > 1 else ~is_autoreset_step[t]
            if action_repeat > 1:
                skipped_steps += int((action_repeat - info["steps"]).sum())
            reset_mask = done[t] = terminated[t] | truncated
            if has_forced_resets:
                limits = self.forced_reset_steps
                reset_mask = reset_mask | ((episode_steps[t] < limits) & (limits <= self.episode_steps))
            if np.count_nonzero(reset_mask):
                episode_boundary[t] = reset_mask
                require_finite(self.observations, "the env's observations")
                # Values are bootstrapped past a time limit, where the cost's budget starts afresh.
                running_costs[done[t]] = 0.0
                final_observations.append(self.observations[reset_mask])
                final_inputs.append(self._compute_inputs(agent, states, reset_mask))
                self.observations, _ = self.env.reset(options={"reset_mask": reset_mask})
                self.episode_steps[reset_mask] = self.forced_reset_steps[reset_mask] = running_costs[reset_mask] = 0
        observations[-1], inputs[-1] = self.observations, self._compute_inputs(agent, states, slice(None))
        require_finite(observations, "the env's observations")
        require_finite(all_actions := np.stack(actions), "the policy's actions")
        require_finite(rewards_and_costs, "the env's rewards or costs")
        step_costs = rewards_and_costs[..., 1:].max(axis=(0, 1)) / action_repeat
        self.max_step_costs = np.maximum(self.max_step_costs, step_costs)
        self.episode_count += int(episode_boundary.sum())
        if update_normalizer:
            agent.normalizer.update(np.concatenate(observations[:-1:_NORMALIZER_STRIDE]))
        return Rollout(
            observations,
            inputs,
            all_actions,
            agent.policy.compute_log_probs(np.concatenate(outputs), np.concatenate(actions)),
            rewards_and_costs,
            accumulated_costs,
            episode_steps,
            terminated,
            done,
            episode_boundary,
            np.concatenate(final_inputs),
            is_autoreset_step if is_autoreset_step.any() else None,
            action_repeat,
            skipped_steps,
            np.concatenate(final_observations),
            initial_states,
            info_values,
        )

    def _compute_inputs(self, agent: Agent, states: np.ndarray, envs: np.ndarray | slice) -> np.ndarray:
        masks = None if self.env.action_masks is None else self.env.action_masks[envs]
        return agent.compute_inputs(self.observations[envs], self.accumulated_costs[envs], masks, states[envs])

    def state_dict(self) -> dict[str, Any]:
        return {
            "env": self.env.state_dict(),
            "divergence_count": self.env.divergence_count,
            "rng": self.rng.bit_generator.state,
            "max_step_costs": self.max_step_costs,
            "episode_count": self.episode_count,
            "observations": self.observations,
            "accumulated_costs": self.accumulated_costs,
            "states": self.states,
            "episode_steps": self.episode_steps,
            "forced_reset_steps": self.forced_reset_steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.env.divergence_count, self.rng.bit_generator.state = state["divergence_count"], state["rng"]
        self.max_step_costs, self.episode_count = state["max_step_costs"], state["episode_count"]
        if state["env"] is None:
            print("This env's state cannot be saved, so its episodes start afresh.", file=sys.stderr)
            self._reset_envs()
            return
        self.env.load_state_dict(state["env"])
        self.observations, self.episode_steps = state["observations"], state["episode_steps"]
        self.states = state["states"]
        self.forced_reset_steps, self.accumulated_costs = state["forced_reset_steps"], state["accumulated_costs"]
