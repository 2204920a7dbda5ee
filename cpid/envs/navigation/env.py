"""The vector env of the navigation tasks. A step selects the active bodies, runs the physics, then the task logic."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode

from cpid.core.resources import require_memory
from cpid.envs.catalog import LIDAR_BINS, MAX_BODIES, ItemKind, NavigationTask
from cpid.envs.fast import FastEnv
from cpid.envs.navigation import active_bodies, gremlins, robots, sampling, state_transfer, task_logic
from cpid.envs.navigation.model import build_model
from cpid.envs.navigation.state import CHECKPOINT_FIELDS, COLUMNS, ENV_STATE_DTYPE, MAX_ITEMS, SUBSTEPS, TASK_DTYPE
from cpid.physics.simulator import Simulator

_BYTES_PER_ENV = 25_000
_MIN_PATH_STEPS = 1000


class NavigationEnv(FastEnv):
    """`num_envs` copies of a navigation `task` on the fast engine."""

    def __init__(self, task: NavigationTask, num_envs: int, threads: int, autoreset_mode: AutoresetMode | str) -> None:
        require_memory(num_envs * _BYTES_PER_ENV, f"num_envs={num_envs}")
        self.task, self.model = task, build_model(task)
        self.simulator = Simulator(self.model, num_envs, SUBSTEPS)
        self.task_records = _make_task_record(task, self.simulator)
        self.env_states = np.zeros(num_envs, ENV_STATE_DTYPE)
        self.has_gremlins, self.gremlin_path = task.items[-1].kind == ItemKind.GREMLIN, np.empty((0, 0))
        # The official tasks sample from NumPy's legacy RandomState, which is this bit generator.
        self.generators = [np.random.Generator(np.random.MT19937(0)) for _ in range(num_envs)]
        self.rngs = sampling.get_handles(self.generators)
        if task.robot == "Point":
            self.min_chunk_size = 256

        lidar_count = sum(items.is_observed for items in task.items)
        high = np.r_[np.full(self.task_records["sensor_size"][0], np.inf), np.ones(LIDAR_BINS * lidar_count)]
        observation_space = Box(np.where(np.isinf(high), -np.inf, 0.0), high, dtype=np.float64)
        spaces = observation_space, Box(*self.model.actuator_ctrlrange.T, dtype=np.float64)
        super().__init__(task, num_envs, threads, autoreset_mode, spaces, self.task_records["step_seconds"].item())

    def _seed_env(self, env_index: int, seed: int) -> None:
        np.random.RandomState(self.generators[env_index].bit_generator).seed(seed)

    def _reset_envs(self, env_indices: np.ndarray) -> None:
        simulator = self.simulator
        self.env_states.view(np.uint8).reshape(self.num_envs, -1)[env_indices] = 0  # Faster than field by field.
        task_logic.reset_envs(self.task_records, self.env_states, env_indices, self.rngs, simulator.rows)
        if self.task.robot != "Point":
            simulator.control[env_indices] = simulator.qacc[env_indices] = simulator.mocap_offsets[env_indices] = 0.0
            simulator.awake_trees[env_indices] = 1
            simulator.has_zero_distance_contact[env_indices] = robots.ROBOTS[self.task.robot].starts_on_floor
            simulator.forward(env_indices)
            state_transfer.read_rows(self.task_records, self.env_states, env_indices, simulator.rows)
        task_logic.write_observations(self.task_records, self.env_states, env_indices, self.observations)

    def _step_envs(self, env_indices: np.ndarray, actions: np.ndarray) -> None:
        # An episode may have no time limit, so the path is extended as the longest one grows.
        if self.has_gremlins and (steps := int(self.env_states["episode_step"].max())) + 1 >= len(self.gremlin_path):
            path_arguments = self.model.opt.timestep, int(self.model.opt.integrator), max(2 * steps, _MIN_PATH_STEPS)
            self.gremlin_path = gremlins.simulate_undisturbed_path(self.task.items[-1], *path_arguments)
        super()._step_envs(env_indices, actions)

    def _step_chunk(self, env_indices: np.ndarray, actions: np.ndarray) -> int:
        simulator, queue, diverged_count = self.simulator, np.empty_like(env_indices), 0
        inputs = simulator.rows, simulator.awake_trees, simulator.has_zero_distance_contact
        if queue_length := active_bodies.step_or_queue(
            self.task_records, self.env_states, env_indices, actions, self.gremlin_path, *inputs, queue
        ):
            queue = queue[:queue_length]
            if diverged_count := simulator.step(queue):
                is_diverged = simulator.diverged[queue] > 0
                env_indices, queue = self._truncate_diverged(env_indices, queue[is_diverged]), queue[~is_diverged]
            state_transfer.read_rows(self.task_records, self.env_states, queue, simulator.rows)
        task_logic.evaluate_steps(
            self.task_records, self.env_states, env_indices, self.rngs, self.step_outputs, self.needs_observations
        )
        return diverged_count

    def state_dict(self) -> dict[str, Any]:
        used_lengths = {
            (MAX_ITEMS,): self.task_records["item_count"][0],
            (MAX_BODIES,): self.task_records["body_count"][0],
        }
        fields = {key: self.env_states[field] for key, field in CHECKPOINT_FIELDS.items()}
        return {
            "worlds": {
                name: values[:, : used_lengths[values.shape[1:2]]] if values.shape[1:2] in used_lengths else values
                for name, values in fields.items()
            },
            "generators": [generator.bit_generator.state for generator in self.generators],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, values in state["worlds"].items():
            # Saved arrays are trimmed to the task's items and bodies, so they can be shorter than the record's.
            self.env_states[CHECKPOINT_FIELDS[key]][*map(slice, values.shape)] = values
        for generator, generator_state in zip(self.generators, state["generators"], strict=True):
            generator.bit_generator.state = generator_state


def _make_task_record(task: NavigationTask, simulator: Simulator) -> np.ndarray:
    """Return `task` as the one-element `TASK_DTYPE` array that the kernels read."""
    task_records, model = np.zeros(1, TASK_DTYPE), simulator.mj_model
    record = task_records[0]
    record["task_type"], record["lidar_range"] = task.task_type, task.lidar_range
    record["max_episode_steps"], record["columns"] = task.max_episode_steps, tuple(map(simulator.columns.get, COLUMNS))
    _fill_robot_fields(record, task.robot, model)
    record["keepout"][0] = task.robot_keepout
    record["placement_bounds"][0] = (task.arena - task.robot_keepout) * np.array([-1, 1, -1, 1])
    first_item, column = 1, record["sensor_size"]
    for items in task.items:
        item_range = slice(first_item, first_item + items.count)
        record["kind"][item_range] = items.kind
        record["radius"][item_range] = items.size
        record["keepout"][item_range] = items.keepout
        centers = np.repeat(items.fixed_positions, 2, axis=1) if items.fixed_positions else 0.0
        half_range = 0.0 if items.fixed_positions else task.arena - items.keepout
        record["placement_bounds"][item_range] = centers + half_range * np.array([-1, 1, -1, 1])
        if items.is_observed:
            record["lidar_column"][item_range], column = column, column + LIDAR_BINS
        if items.costs:
            record["cost_column"][item_range] = 1 + task.cost_names.index(items.costs[0])
        if items.kind == ItemKind.GOAL:
            record["goal_item"] = first_item
        if items.kind in (ItemKind.BUTTON, ItemKind.PILLAR):
            record["first_fixture"], record["fixture_count"] = first_item, items.count
        if items.density:
            record["body_count"], record["body_penetration"] = items.count, items.penetration
            record["body_half_width"] = items.half_width
        first_item += items.count
    has_bodies_on_floor = record["body_count"] and not record["body_penetration"]
    record["starts_on_floor"] = has_bodies_on_floor or robots.ROBOTS[task.robot].starts_on_floor
    record["item_count"], record["first_body"] = first_item, first_item - record["body_count"]
    record["first_contact_sensor"] = model.nsensordata - record["fixture_count"] - record["body_count"]
    return task_records


def _fill_robot_fields(record: Any, name: str, model: Any) -> None:
    robot, features = robots.ROBOTS[name], robots.get_sensor_features(name, model)
    record["is_point"], record["step_seconds"] = name == "Point", model.opt.timestep * SUBSTEPS
    record["bounding_radius"] = robot.bounding_radius
    record["max_speed_change"] = robot.max_speed_change
    record["min_height"] = robot.min_height
    free_body_count = model.ntree - 1  # Each has a free joint.
    record["nq"], record["nv"], record["nu"] = model.nq - 7 * free_body_count, model.nv - 6 * free_body_count, model.nu
    record["feature_count"], record["sensor_size"] = len(features), sum(encoding for encoding, _ in features)
    record["sensor_encoding"][: len(features)], record["sensor_address"][: len(features)] = zip(*features, strict=True)
    record["start_qpos"][: record["nq"]] = model.qpos0[: record["nq"]]
    if name == "Ant":  # Its ankles start bent.
        record["start_qpos"][8:15:2] = math.pi / 2 * np.array([1, -1, -1, 1])
        record["start_noise"][7:15] = 0.1 * np.array([1, 1, 1, -1, 1, -1, 1, 1])
