"""The fast engine for the velocity tasks, on Gymnasium's model files."""

import math
from importlib.resources import files
from typing import Any

import mujoco
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode

from cpid.core.jit import Record, helper, kernel
from cpid.core.resources import require_memory
from cpid.envs import mujoco_compat
from cpid.envs.catalog import VelocityTask
from cpid.envs.fast import FastEnv
from cpid.physics.pgs_simulator import PgsSimulator
from cpid.physics.simulator import Simulator

_FLOAT_FIELDS = ("speed_limit", "control_weight", "healthy_reward", "forward_weight", "reset_noise")
_BOUND_FIELDS = ("min_height", "max_height", "max_tilt", "max_state_magnitude", "observed_speed_limit")
_INTEGER_FIELDS = (
    "excluded_position_count",
    "max_episode_steps",
    "has_lateral_speed",
    "height_index",
    "has_normal_velocity_noise",
)
_COLUMNS = ("qvel", "qacc", "control", "mocap", "sensordata", "origin")
_TASK_DTYPE = np.dtype(
    [(name, "f8") for name in (*_FLOAT_FIELDS, *_BOUND_FIELDS, "step_seconds")]
    + [(name, "i8") for name in (*_INTEGER_FIELDS, *_COLUMNS)]
)
"""A `VelocityTask`, and the columns of a row of the state. The row begins with `qpos`."""


@helper
def _write_observation(task: Record, row: np.ndarray, position: np.ndarray, observation: np.ndarray) -> None:
    """Write `observation`, and `position`, the (x, y) whose velocity sets the reward and cost. y is 0 unless
    `has_lateral_speed`.
    """
    position[0], position[1] = (row[task.origin], row[task.origin + 1]) if task.has_lateral_speed else (row[0], 0.0)
    excluded_count, limit = task.excluded_position_count, task.observed_speed_limit
    for column in range(excluded_count, task.qacc):
        observation[column - excluded_count] = (
            row[column] if column < task.qvel else min(max(row[column], -limit), limit)
        )
    for offset in range(task.origin - task.sensordata):
        observation[task.qacc - excluded_count + offset] = row[task.sensordata + offset]


@helper
def _is_healthy(task: Record, row: np.ndarray) -> bool:
    for column in range(2, task.qacc):
        if abs(row[column]) >= task.max_state_magnitude:
            return False
    return (
        task.min_height < row[task.height_index] < task.max_height and abs(row[task.height_index + 1]) < task.max_tilt
    )


@kernel
def _initialize_states(
    task_records: np.ndarray,
    rows: np.ndarray,
    env_indices: np.ndarray,
    samples: np.ndarray,
    qpos0: np.ndarray,
    steps: np.ndarray,
) -> None:
    """Write initial states. `samples` has an entry for each of `qpos` and `qvel`, uniform on [0, 1) or normal as the
    task sets.
    """
    task = task_records[0]
    for sample_index, env_index in enumerate(env_indices):
        row, noise = rows[env_index], task.reset_noise
        row[:], steps[env_index] = 0.0, 0
        for column, sample in enumerate(samples[sample_index]):
            if column < task.qvel:
                row[column] = qpos0[column] + (2 * noise * sample - noise)
            else:
                row[column] = noise * sample if task.has_normal_velocity_noise else 2 * noise * sample - noise
        if task.has_lateral_speed:  # MuJoCo 2.3.3 normalized the quaternion in place.
            length = math.sqrt(row[3] ** 2 + row[4] ** 2 + row[5] ** 2 + row[6] ** 2)
            for column in range(3, 7):
                row[column] /= length


@kernel
def _write_observations(
    task_records: np.ndarray, rows: np.ndarray, env_indices: np.ndarray, positions: np.ndarray, observations: np.ndarray
) -> None:
    for env_index in env_indices:
        _write_observation(task_records[0], rows[env_index], positions[env_index], observations[env_index])


@kernel
def _evaluate_steps(
    task_records: np.ndarray,
    rows: np.ndarray,
    env_indices: np.ndarray,
    positions: np.ndarray,
    steps: np.ndarray,
    step_outputs: tuple[np.ndarray, ...],
) -> None:
    task, (observations, rewards, costs, terminated, truncated) = task_records[0], step_outputs
    for env_index in env_indices:
        row, x, y, squared_control = rows[env_index], positions[env_index, 0], positions[env_index, 1], 0.0
        _write_observation(task, row, positions[env_index], observations[env_index])
        forward = (positions[env_index, 0] - x) / task.step_seconds
        lateral = (positions[env_index, 1] - y) / task.step_seconds
        for column in range(task.control, task.mocap):
            squared_control += row[column] ** 2
        rewards[env_index] = task.forward_weight * forward + task.healthy_reward - task.control_weight * squared_control
        costs[env_index, 0] = (math.hypot(forward, lateral) if task.has_lateral_speed else forward) > task.speed_limit
        steps[env_index] += 1
        terminated[env_index] = not _is_healthy(task, row)
        truncated[env_index] = steps[env_index] >= task.max_episode_steps


class VelocityEnv(FastEnv):
    """`num_envs` copies of a velocity `task` on the fast engine."""

    min_chunk_size = 32

    def __init__(self, task: VelocityTask, num_envs: int, threads: int, autoreset_mode: AutoresetMode | str) -> None:
        self.task = task
        require_memory(num_envs * (2e4 if task.model == "humanoid" else 1e4), f"num_envs={num_envs}")
        path = files("gymnasium") / "envs" / "mujoco" / "assets" / f"{task.model}.xml"
        spec = mujoco.MjSpec.from_string(path.read_text())
        for tendon in spec.tendons if task.model == "humanoid" else ():
            spec.delete(tendon)  # Its two tendons have no spring, damper, limit or actuator.
        self.model = model = mujoco_compat.compile_with_legacy_behavior(spec)
        simulator_class = PgsSimulator if model.opt.solver == mujoco.mjtSolver.mjSOL_PGS else Simulator
        self.simulator = simulator = simulator_class(model, num_envs, task.substeps)
        self.position, self.steps = np.zeros((num_envs, 2)), np.zeros(num_envs, dtype=np.int64)
        self.generators = [np.random.default_rng(0) for _ in range(num_envs)]
        step_seconds = task.substeps * model.opt.timestep
        values = vars(task) | simulator.columns | {"step_seconds": step_seconds}
        self.task_records = np.array([tuple(values[name] for name in _TASK_DTYPE.names or ())], _TASK_DTYPE)

        observation_size = model.nq - task.excluded_position_count + model.nv + simulator.sensordata.shape[1]
        spaces = (
            Box(-np.inf, np.inf, (observation_size,), np.float64),
            Box(*model.actuator_ctrlrange.T, dtype=np.float64),
        )
        super().__init__(task, num_envs, threads, autoreset_mode, spaces, step_seconds)

    def _seed_env(self, env_index: int, seed: int) -> None:
        self.generators[env_index] = np.random.default_rng(seed)

    def _reset_envs(self, env_indices: np.ndarray) -> None:
        simulator, nq = self.simulator, self.model.nq
        samples = np.empty((len(env_indices), nq + self.model.nv))
        for env_index, row in zip(env_indices.tolist(), samples, strict=True):
            rng = self.generators[env_index]
            rng.random(out=row[:nq])
            (rng.standard_normal if self.task.has_normal_velocity_noise else rng.random)(out=row[nq:])
        _initialize_states(self.task_records, simulator.rows, env_indices, samples, self.model.qpos0, self.steps)
        simulator.forward(env_indices)
        _write_observations(self.task_records, simulator.rows, env_indices, self.position, self.observations)

    def _step_envs(self, env_indices: np.ndarray, actions: np.ndarray) -> None:
        self.simulator.control[:] = actions
        super()._step_envs(env_indices, actions)

    def _step_chunk(self, env_indices: np.ndarray, actions: np.ndarray) -> int:
        simulator = self.simulator
        if diverged_count := simulator.step(env_indices):
            env_indices = self._truncate_diverged(env_indices, env_indices[simulator.diverged[env_indices] > 0])
        _evaluate_steps(self.task_records, simulator.rows, env_indices, self.position, self.steps, self.step_outputs)
        return diverged_count

    def _get_state_arrays(self) -> dict[str, np.ndarray]:
        return {"qpos": self.simulator.qpos, "qvel": self.simulator.qvel, "qacc_warmstart": self.simulator.qacc}

    def state_dict(self) -> dict[str, Any]:
        generators = [generator.bit_generator.state for generator in self.generators]
        return {
            "fields": self._get_state_arrays(),
            "position": self.position,
            "steps": self.steps,
            "generators": generators,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, field in self._get_state_arrays().items():
            field[:] = state["fields"][name]
        self.position[:], self.steps[:] = state["position"], state["steps"]
        for generator, generator_state in zip(self.generators, state["generators"], strict=True):
            generator.bit_generator.state = generator_state
