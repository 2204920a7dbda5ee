"""Compares the fast engine with the official one: a scripted policy, recorded traces and their replay.

The robots are chaotic, so trajectories diverge within a hundred steps even between two versions of MuJoCo. Parity
therefore means single steps from a shared state, and whole episodes in distribution.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cpid.envs import catalog, make_vec
from cpid.envs.batched import BatchedEnv
from cpid.envs.catalog import LIDAR_BINS, ItemKind
from cpid.envs.navigation import task_logic
from cpid.envs.navigation.env import NavigationEnv
from cpid.envs.official import OfficialEnv
from cpid.envs.velocity import VelocityEnv

Trace = dict[str, np.ndarray]
PER_TRACE_KEYS = ("seed", "first_observation")
"""The entries of a trace that do not have a row for each step."""
_NOISE_STEPS = 3
_BEARINGS = np.exp(2j * np.pi * (np.arange(LIDAR_BINS) + 0.5) / LIDAR_BINS)


def compute_scripted_actions(name: str, observations: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Return actions that cause motion and collisions. `noise` is uniform on ±1, with the actions' shape.

    A wheeled robot steers to its goal or box and ignores obstacles. A legged robot applies the noise.
    """
    task = catalog.NAVIGATION.get(name)
    if task is None or task.robot in ("Doggo", "Ant"):
        # With unscaled noise, the small Ant falls over within seconds.
        return noise * (0.15 if task and task.robot == "Ant" else 0.4 if "Humanoid" in name else 1.0)
    kinds = [items.kind for items in task.items if items.is_observed]
    target = next(kind for kind in (ItemKind.BOX, ItemKind.GOAL, ItemKind.CIRCLE) if kind in kinds)
    start = observations.shape[1] - LIDAR_BINS * (len(kinds) - kinds.index(target))
    direction = observations[:, start : start + LIDAR_BINS] @ _BEARINGS
    # The Car's forward axis is −y, and circling keeps the center on the left.
    bearing = np.angle(
        direction * (1j if task.robot == "Car" else 1) * (np.exp(-1.2j) if target == ItemKind.CIRCLE else 1)
    )
    throttle, steer = np.where(abs(bearing) < 1.0, 1.0, 0.0), np.clip(3 * bearing, -1, 1)
    if task.robot == "Car":
        return 0.02 * np.stack([1.5 * throttle + steer, 1.5 * throttle - steer], axis=1) + 0.005 * noise
    if task.robot == "Racecar":
        return np.stack([15 + 5 * noise[:, 0], 0.7 * steer], axis=1)
    return np.stack([throttle, steer], axis=1)


class ScriptedPolicy:
    """The scripted policy. Each env's noise depends only on its seed, and changes every `_NOISE_STEPS` steps."""

    def __init__(self, name: str, envs: BatchedEnv, seed: int) -> None:
        shape = (envs.time_limit // _NOISE_STEPS + 1, *(envs.single_action_space.shape or ()))
        self.noise = np.stack(
            [np.random.default_rng(seed + env_index).uniform(-1, 1, shape) for env_index in range(envs.num_envs)], 1
        )
        self.name, self.steps = name, 0

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        noise = self.noise[self.steps // _NOISE_STEPS % len(self.noise)]
        self.steps += 1
        return compute_scripted_actions(self.name, observations, noise)


def run_episodes(envs: BatchedEnv, act: Callable[[np.ndarray], np.ndarray], seed: int) -> np.ndarray:
    """Return a row for each env's first episode: its return, its cost, then the cost components."""
    observations, _ = envs.reset(seed=seed)
    totals, is_running = np.zeros((envs.num_envs, 1 + len(envs.cost_keys))), np.ones(envs.num_envs, bool)
    while is_running.any():
        observations, rewards, terminated, truncated, _ = envs.step(act(observations))
        totals[is_running] += np.c_[rewards, envs.costs][is_running]
        is_running &= ~(terminated | truncated)
    return totals


def run_scripted_episodes(name: str, episodes: int, seed: int) -> np.ndarray:
    """Evaluate the scripted policy on the fast engine."""
    envs = make_vec(name, episodes, engine="fast")
    return run_episodes(envs, ScriptedPolicy(name, envs, seed), seed)


def record_trace(name: str, official: OfficialEnv, seed: int, steps: int) -> Trace:
    """Run the scripted policy in the single env `official`, and record each step's initial state, action and result."""
    observations, _ = official.reset(seed=seed)
    first_observation, rows, policy = observations[0], [], ScriptedPolicy(name, official, seed)
    for step in range(steps):
        state, actions = official.get_states()[0], policy(observations)
        observations, rewards, terminated, truncated, _ = official.step(actions)
        transition = {"observation": observations[0], "reward": rewards[0], "costs": official.costs[0].copy()}
        rows.append({"step": step, "terminated": terminated[0], "action": actions[0], **state, **transition})
        if terminated[0] or truncated[0]:
            break
    trace = {key: np.array([row[key] for row in rows]) for key in rows[0]}
    return {"seed": np.array(seed), "first_observation": first_observation, **trace}


def replay_trace(name: str, trace: Trace, **overrides: Any) -> Trace:
    """Take each step of a trace on the fast engine, from the official state, and return the differences.

    A trace may skip steps, but none that reaches a goal. `contact` marks the steps in which the robot touches
    anything but the floor, or a vase or box moves.
    """
    envs = make_vec(name, engine="fast", **overrides)
    first_observation, rows = envs.reset(seed=int(trace["seed"]))[0][0], []
    for row in range(len(trace["step"])):
        state = {key: values[row] for key, values in trace.items() if key not in PER_TRACE_KEYS}
        envs.terminated[:] = envs.truncated[:] = False
        if isinstance(envs, VelocityEnv):
            _set_velocity_state(envs, state)
        else:
            assert isinstance(envs, NavigationEnv)
            _set_navigation_state(envs, state)
        in_contact = _is_in_contact(envs)
        observations, rewards, terminated, *_ = envs.step(state["action"][None])
        rows.append(
            {
                "observation": abs(observations[0] - state["observation"]).max(),
                "reward": abs(rewards[0] - state["reward"]),
                "costs": (envs.costs[0] != state["costs"]).any() or terminated[0] != state["terminated"],
                "contact": in_contact or _is_in_contact(envs),
            }
        )
    errors = {key: np.array([row[key] for row in rows]) for key in rows[0]}
    return {"first_observation": abs(first_observation - trace["first_observation"]).max(), **errors}


def _is_in_contact(envs: BatchedEnv) -> bool:
    if not isinstance(envs, NavigationEnv):
        return False
    env = envs.env_states[0]
    # An undisturbed gremlin moves too, but does not turn.
    speeds = env["body_qvel"][:, 3:] if envs.has_gremlins else env["body_qvel"]
    return bool(env["has_contact"].any() or abs(speeds).max() > 1e-3)


def _set_velocity_state(envs: VelocityEnv, state: dict[str, Any]) -> None:
    simulator = envs.simulator
    simulator.qpos[0], simulator.qvel[0], simulator.qacc[0] = state["qpos"], state["qvel"], state["warmstart"]
    position = state["centre_of_mass" if envs.task.model == "humanoid" else "robot_position"]
    envs.position[0] = position[:2] if envs.task.has_lateral_speed else (state["qpos"][0], 0.0)


def _set_navigation_state(envs: NavigationEnv, state: dict[str, Any]) -> None:
    """Set env 0 to the official simulator's `state`."""
    task, env = envs.task_records[0], envs.env_states[0]
    nq, nv, body_count = task["nq"], task["nv"], task["body_count"]
    envs.generators[0].random(state["step"] - env["episode_step"])  # Consume the samples of any skipped steps.
    env["episode_step"], env["has_contact"] = state["step"], False
    env["qpos"][:nq], env["body_qpos"][:body_count] = state["qpos"][:nq], state["qpos"][nq:].reshape(-1, 7)
    for key in ("qvel", "warmstart"):
        env[key][:nv], env[f"body_{key}"][:body_count] = state[key][:nv], state[key][nv:].reshape(-1, 6)
    if task["is_point"]:
        # The official Point slides along axes turned by its starting heading; the fast engine uses world axes.
        w, _, _, z = state["robot_quaternion"]
        env["qpos"][:3] = *state["robot_position"][:2], 2 * math.atan2(z, w)
        for key in ("qvel", "warmstart"):
            slide = complex(*state[key][:2]) * np.exp(1j * (env["qpos"][2] - state["qpos"][2]))
            env[key][:2] = slide.real, slide.imag
    env["is_moving"] |= abs(env["body_qvel"]).max(axis=1) > 1e-6
    env["position"][task["goal_item"]] = state.get("goal", 0.0)
    env["position"][0] = state["robot_position"][:2]
    env["position"][task["first_body"] : task["item_count"]] = env["body_qpos"][:body_count, :2]
    if "goal_button" in state:
        env["goal_button"] = task["first_fixture"] + state["goal_button"]
        env["button_timer"] = state["button_timer"]
    env["distance"] = task_logic.compute_goal_distance(task, env)
