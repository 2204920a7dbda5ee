"""The training loop of every deep algorithm. Iteration k of PID-Lagrangian PPO (Stooke, Achiam and Abbeel 2020) is

    J_k = Σ_t S(t) c(t), the episode cost at batch k                     cost_estimator.EpisodeCostEstimator
    I_k = (I_{k−1} + K_I (J_k − d))+                                     control.pid.PIDMultiplier
    λ_k = (K_P (J_k − d) + I_k + K_D (J_k − J_{k−1})+)+
    β_k = ‖∇J‖ / ‖∇J_C‖, or a constant                                   on_policy.algorithm.OnPolicyAlgorithm
    θ moves along (∇J − λ_k β_k ∇J_C) / (1 + λ_k), by PPO on batch k     updates.ppo.Ppo

Under `algo.lag`, the policy from before that update collects batch k + 1 during it. Under `algo.predict`, P acts at
each gradient step on the predicted cost in place of J_k.

`lagrangian` is the same with kp = kd = 0, and `ppo` with all gains at 0. Each of several constraints has its own
J_k, λ, β and critic, and their terms add.
"""

import copy
import math
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any

import numpy as np
import torch

from cpid.core.errors import UserError
from cpid.core.resources import require_memory
from cpid.core.rng import GlobalGenerators
from cpid.core.run_writer import RunWriter
from cpid.envs.spaces import SpaceFlattener, serialize_space
from cpid.safe_rl import factories
from cpid.safe_rl.agent import Agent, create_action_scaling, load_action_scaling, use_one_torch_thread
from cpid.safe_rl.algorithm import AlgorithmArguments, UpdateMetrics, find_device
from cpid.safe_rl.calibration import AgentWeights, CalibrationPath
from cpid.safe_rl.collector import Collector
from cpid.safe_rl.columns import add_suffix, get_suffix, merge_columns
from cpid.safe_rl.config import ActionMode, ConstrainedConfig
from cpid.safe_rl.cost_control import CostControl
from cpid.safe_rl.cost_estimator import EpisodeCostEstimator, EpisodeEstimate
from cpid.safe_rl.env_config import FunctionEnvConfig
from cpid.safe_rl.env_factory import create_env_factory
from cpid.safe_rl.episodes import ProgressCallback
from cpid.safe_rl.evaluation import TrainingStatistics, create_evaluator
from cpid.safe_rl.limits import CostLimit
from cpid.safe_rl.off_policy.config import SacConfig
from cpid.safe_rl.off_policy.replay import ReplayBuffer
from cpid.safe_rl.policy_search import PolicySearch
from cpid.safe_rl.registry import ALGORITHMS
from cpid.safe_rl.rollout import Rollout
from cpid.safe_rl.schedule import Phase, TrainingSchedule
from cpid.safe_rl.sequences import PackedStep
from cpid.safe_rl.serialization import load_arrays, to_arrays
from cpid.safe_rl.settings import DeepRlSettings
from cpid.safe_rl.traced_network import trace_network

_BYTES_PER_OBSERVATION_VALUE = 32


def _initialize_update_thread() -> None:
    # Adam's moments of a dead unit decay into denormal numbers, which are slow.
    torch.set_flush_denormal(True)
    # autograd orders a graph's nodes by a counter of the thread that created them. If a GPU's own autograd thread
    # created those of a double backward, the order of their sums would depend on what the process had run before.
    torch.autograd.set_multithreading_enabled(False)


class DeepRlTrainer:
    """Trains the algorithm that `settings` name, on `threads` cores."""

    def __init__(self, settings: DeepRlSettings, threads: int) -> None:
        self.settings, self.threads, self.env_factory = settings, threads, create_env_factory(settings)
        self.global_rng = GlobalGenerators([settings.seed, 2])
        self.update_thread = ThreadPoolExecutor(1, initializer=_initialize_update_thread)
        self.auxiliary_thread = ThreadPoolExecutor(1, initializer=_initialize_update_thread)
        with self.global_rng, use_one_torch_thread(), ExitStack() as on_error:
            self.control = CostControl(settings, self.env_factory.max_episode_cost)
            self.constraints = self.control.constraints
            self.env = self.env_factory.create_env(settings.num_envs, threads, [settings.seed, 0])
            on_error.callback(self.env.close)
            self.schedule = TrainingSchedule(settings.algo, settings.total_steps, self.env.num_envs)
            self._create_agent()
            on_error.pop_all()
        # A user's env and a user's rule may both draw from the global generators, and must not race for them.
        shares_rng = self.collector.custom_env and (settings.update or settings.has_custom_multiplier)
        self.is_concurrent = threads > 1 and not shares_rng
        self.info_estimator = EpisodeCostEstimator(len(self.env.info_keys))
        self.next_rollout: Rollout | None = None
        self.iteration = self.steps = 0
        self.calibration_path = CalibrationPath() if self.schedule.is_calibrating else None
        self.selection: dict[str, Any] = {}
        """The snapshot's entries that `evaluate_policy` has chosen, until training continues."""
        self.evaluation: dict[str, Any] = {}

    @property
    def done(self) -> bool:
        return self.steps >= self.settings.total_steps

    @property
    def replay_buffer(self) -> ReplayBuffer | None:
        return self.algorithm.replay_buffer

    def run_iteration(self) -> list[dict[str, Any]]:
        """Collect a batch, estimate its cost, update the multipliers and the networks, and return the metrics."""
        self.selection = {}
        with self.global_rng, use_one_torch_thread():
            self._sync_agent()
            rollout, phase = self.next_rollout or self._collect_rollout(), self._get_phase()
            info_columns = self._estimate_info_sums(rollout)
            rollout, estimate = self.control.update(rollout, self.steps, phase, self.collector.max_step_costs)
            self._stagger_episodes(estimate, rollout.action_repeat)
            if self.calibration_path:
                self.calibration_path.record_iterate(self.agent, phase, estimate, self.constraints)

            arguments = rollout, self.constraints, None if phase.is_warm_up else estimate, phase
            update = self.update_thread.submit(self.algorithm.update, *arguments, copy.copy(self.agent.normalizer))
            try:
                self.iteration, self.steps = self.iteration + 1, self.steps + rollout.step_count
                if not self.is_concurrent:
                    wait([update])
                self.next_rollout = self._collect_rollout() if self.settings.algo.lag and not self.done else None
            finally:
                wait([update])
            return [self._build_row(estimate, info_columns, update.result())]

    def _create_agent(self) -> None:
        settings, env, observation_size = self.settings, self.env, self.env.observations.shape[1]
        batch_size, cost_limits = settings.algo.batch_size, factories.get_observed_limits(settings)
        input_size = observation_size + len(settings.limits) * settings.observes_accumulated_cost
        batch_bytes = int(self.schedule.max_batch_growth * batch_size) * input_size * _BYTES_PER_OBSERVATION_VALUE
        require_memory(batch_bytes, f"algo.batch_size={batch_size}")
        algorithm_rng, collector_rng = np.random.default_rng([settings.seed, 0]).spawn(2)
        self.collector = Collector(env, [f"cost{get_suffix(name)}" for name in settings.limits], collector_rng)
        custom_env = self.collector.custom_env
        self.flattener = (
            custom_env.flattener
            if custom_env
            else SpaceFlattener(env.single_observation_space, env.single_action_space)
        )
        action_space = custom_env.effective_action_space if custom_env else env.single_action_space
        arguments = AlgorithmArguments(
            settings.algo,
            settings.discount,
            find_device(settings.device),
            factories.get_network_factory(settings),
            settings.get_component("update"),
            input_size,
            0 if env.action_masks is None else env.action_masks.shape[1],
            SpaceFlattener(env.single_observation_space, action_space).flat_action_space,
            list(settings.limits),
            algorithm_rng,
            self.auxiliary_thread if self.threads > 1 else None,
        )
        self.algorithm = ALGORITHMS[settings.algo.name].create_algorithm(arguments)
        policy = copy.deepcopy(self.algorithm.policy).cpu()
        normalizer = factories.create_normalizer(settings, observation_size)
        self.agent = Agent(normalizer, policy, create_action_scaling(action_space), cost_limits)

    def _sync_agent(self) -> None:
        """The agent has a copy of the policy, which stays on the CPU and does not change during an update."""
        self.agent.policy.load_state_dict(self.algorithm.policy.state_dict())

    def _get_phase(self) -> Phase:
        return self.schedule.get_phase(self.steps, self.constraints[0].updated, self.control.steps_per_event)

    def _collect_rollout(self) -> Rollout:
        phase = self._get_phase()
        return self.collector.collect(self.agent, phase.action_count, phase.action_repeat, phase.updates_normalizer)

    def _stagger_episodes(self, estimate: EpisodeEstimate | None, action_repeat: int) -> None:
        estimator = self.control.estimator
        if estimate and estimator.is_first_estimate and estimator.has_similar_lengths:
            self.collector.stagger_episodes(estimate.length * action_repeat)

    def _estimate_info_sums(self, rollout: Rollout) -> dict[str, float | None]:
        if not (keys := self.env.info_keys):
            return {}
        estimate = self.info_estimator.update(rollout._replace(rewards_and_costs=rollout.info_values))
        return {f"info_{key}": estimate and estimate.totals[index] for index, key in enumerate(keys)}

    def _build_row(
        self, estimate: EpisodeEstimate | None, info_columns: dict[str, Any], metrics: UpdateMetrics
    ) -> dict[str, Any]:
        progress = {"iteration": self.iteration, "steps": self.steps, "seconds": None}
        groups = [progress, {"return": estimate and estimate.totals[0]}]
        by_constraint = self.settings.limits, self.control.get_metrics(estimate), metrics.by_constraint
        for name, control_groups, update_columns in zip(*by_constraint, strict=True):
            groups += [*control_groups, add_suffix(update_columns, name)]
        groups += [{"episode_length": estimate and self.control.episode_length}, info_columns]
        return merge_columns([*groups, *metrics.groups])

    def evaluate_policy(self, report_progress: ProgressCallback) -> None:
        """Select the policy to deliver, which `create_snapshot` then returns, and test it."""
        settings = self.settings
        self._sync_agent()
        # Two sets of envs would double the peak memory. A function may return the same vector env again.
        if not isinstance(settings.env, FunctionEnvConfig):
            self._close_env()
        evaluator = create_evaluator(
            self.env_factory,
            TrainingStatistics(
                self._get_cost_limits(),
                self.steps,
                self._count_episodes_per_env(),
                self.control.episode_length,
                self.control.compute_relative_cost_std(),
            ),
            episode_count=settings.algo.eval_episodes,
            num_envs=settings.num_envs,
            threads=self.threads,
            seed=settings.seed,
            report_progress=report_progress,
            is_calibrating=self.schedule.is_calibrating,
        )
        mode, self.selection = settings.algo.fixed_action_mode, {}
        with closing(evaluator):
            if self.calibration_path:
                vertices = self.calibration_path.list_vertices(self.agent)
                agent, limits, self.evaluation = PolicySearch(evaluator, vertices, self.agent, mode).deliver_policy()
                self.selection = AgentWeights.copy_from(agent)._asdict()
                self.selection |= {"limits": _serialize_limits(limits), "test_episodes": self.evaluation["episodes"]}
            else:
                is_constrained = isinstance(settings.algo, ConstrainedConfig)
                self.evaluation = evaluator.evaluate_agent(self.agent, mode, is_constrained)
        self.selection["action_mode"] = self.evaluation["action_mode"]

    def compute_results(self, record: RunWriter) -> dict[str, Any]:
        """Return the summary, after `evaluate_policy`."""
        settings, results = self.settings, dict(self.evaluation)
        for name, constraint in zip(settings.limits, self.constraints, strict=True):
            results |= add_suffix({"cost_excess": constraint.excess, "lambda": constraint.value}, name)
            if results[f"verdict{get_suffix(name)}"] != "met":
                results["message"] += constraint.describe_cap()
        results["message"] += self._describe_caveats()
        return results | {"env": settings.task_name, "steps": self.steps, "blow_ups": self.env.divergence_count}

    def _describe_caveats(self) -> str:
        settings, constraint, caveats = self.settings, self.constraints[0], ""
        if isinstance(settings.algo, ConstrainedConfig) and not constraint.updated:
            effect = f"λ stayed at {constraint.value:g}" if constraint.value else "the policy trained unconstrained"
            caveats += (
                f" Training ended before the cost was estimated and acted on, so {effect};"
                " raise total_steps or lower num_envs."
            )
        config, buffer = settings.algo, self.replay_buffer
        if isinstance(config, SacConfig) and buffer and buffer.row_count < config.learning_starts:
            caveats += f" The policy is untrained: the run ended before algo.learning_starts={config.learning_starts}."
        if self.env.divergence_count:
            caveats += (
                f" In training, {self.env.divergence_count} episodes were truncated because the physics diverged."
            )
        if settings.task_name != settings.env.name:
            caveats += f" The task was changed: {settings.task_name}."
        return caveats

    def _count_episodes_per_env(self) -> int:
        return math.ceil(self.collector.episode_count / self.env.num_envs)

    def _get_cost_limits(self) -> dict[str, CostLimit]:
        return self.control.get_limits(self.collector.max_step_costs)

    @cached_property
    def _graph(self) -> list[Any] | None:
        """Lets a user's network be loaded and exported without its code."""
        if not self.settings.network:
            return None
        policy = self.agent.policy
        network = PackedStep(policy.net) if policy.state_size else policy.net
        with GlobalGenerators(0):
            return trace_network(network, self.agent.input_size - policy.mask_size + policy.state_size)

    def create_snapshot(self) -> dict[str, Any]:
        """Return what is needed to act, to be evaluated and to initialize another run."""
        return self._describe_last_iterate() | self.selection

    def _describe_last_iterate(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "limits": _serialize_limits(self._get_cost_limits()),
            "test_episodes": None,
            "episodes_per_env": self._count_episodes_per_env(),
            "episode_length": self.control.episode_length,
            # Training constrains the sampling policy, so only an evaluation or a setting delivers the mean action.
            "action_mode": self.settings.algo.action_mode or ActionMode.STOCHASTIC,
            "spaces": [serialize_space(self.flattener.observation_space), serialize_space(self.flattener.action_space)],
            "graph": self._graph,
            "mask_size": self.agent.policy.mask_size,
            "state_size": self.agent.policy.state_size,
            "normalizer": self.agent.normalizer.state_dict(),
            "action_scaling": self.agent.action_scaling,
            "policy": to_arrays(self.algorithm.policy),
            "critics": self.algorithm.get_critic_weights(),
        }

    def load_snapshot(self, snapshot: dict[str, Any]) -> None:
        """Load the networks and the normalizer of a checkpoint or `snapshot`."""
        expected_shapes = {name: tuple(tensor.shape) for name, tensor in self.algorithm.policy.state_dict().items()}
        if expected_shapes != {name: array.shape for name, array in snapshot["policy"].items()}:
            source = f"init={self.settings.init}" if self.settings.init else "the checkpoint"
            raise UserError(f"{source} does not fit this run: its policy has other observations, actions or layers")
        load_arrays(self.algorithm.policy, snapshot["policy"])
        self.algorithm.load_critic_weights(snapshot["critics"], [name for name, _ in snapshot["limits"]])
        self.agent.normalizer.load_state_dict(snapshot["normalizer"])

    def state_dict(self) -> dict[str, Any]:
        last_iterate = self._describe_last_iterate()
        training_state = {
            # Readers of the checkpoint get the selected policy, and training continues from the last iterate.
            "replaced_by_selection": {key: last_iterate[key] for key in self.selection},
            "calibration_path": self.calibration_path and self.calibration_path.state_dict(),
            "iteration": self.iteration,
            "next_rollout": self.next_rollout and self.next_rollout._asdict(),
            "collector": self.collector.state_dict(),
            "algorithm": self.algorithm.state_dict(),
            "global_rng": self.global_rng.state,
            "info_estimator": self.info_estimator.state_dict() if self.env.info_keys else None,
        }
        return last_iterate | self.selection | training_state | self.control.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.selection = {key: state[key] for key in state["replaced_by_selection"]}
        self.load_snapshot(state | state["replaced_by_selection"])
        if self.calibration_path:
            self.calibration_path.load_state_dict(state["calibration_path"])
        self.iteration, self.steps = state["iteration"], state["steps"]
        self.agent.action_scaling = load_action_scaling(state["action_scaling"], self.flattener.action_space)
        # A release without action masks may have collected it.
        if state["next_rollout"] and state["mask_size"] == self.agent.policy.mask_size:
            self.next_rollout = Rollout(**state["next_rollout"])
        if state["info_estimator"]:
            self.info_estimator.load_state_dict(state["info_estimator"])
        self.global_rng.state = state["global_rng"] or self.global_rng.state
        self.control.load_state_dict(state)
        self.algorithm.load_state_dict(state["algorithm"])
        with self.global_rng:
            self.collector.load_state_dict(state["collector"])

    def _close_env(self) -> None:
        with self.global_rng:
            self.env.close()

    def close(self) -> None:
        self.update_thread.shutdown()
        self.auxiliary_thread.shutdown()
        self._close_env()


def _serialize_limits(limits: dict[str, CostLimit]) -> list[Any]:
    return [[name, limit._asdict()] for name, limit in limits.items()]
