"""Projects an env of the fast engine to 2D shapes in meters, which can be drawn without OpenGL."""

from dataclasses import dataclass

import mujoco
import numpy as np

from cpid.envs.batched import BatchedEnv
from cpid.envs.catalog import ItemKind
from cpid.envs.navigation.env import NavigationEnv
from cpid.envs.velocity import VelocityEnv

_CIRCLE_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_CORNERS = np.array(np.meshgrid([-1, 1], [-1, 1], [-1, 1])).reshape(3, -1).T
_SPHERE_POINTS = np.concatenate(
    [
        np.roll(np.c_[np.cos(_CIRCLE_ANGLES), np.sin(_CIRCLE_ANGLES), 0 * _CIRCLE_ANGLES], shift, axis=1)
        for shift in range(3)
    ]
)


@dataclass
class Scene:
    """A 2D view with the given `center` and `half_width`."""

    shapes: list[tuple[str, np.ndarray]]
    """From back to front: each shape's kind, and points whose convex hull is its outline."""
    robot_position: np.ndarray
    center: np.ndarray
    half_width: float
    step_seconds: float


def build_scene(envs: BatchedEnv, env_index: int = 0) -> Scene:
    """Return the scene of one env: a top view for navigation tasks and a side view for velocity tasks."""
    if isinstance(envs, VelocityEnv):
        return _build_side_view(envs, env_index)
    assert isinstance(envs, NavigationEnv)
    return _build_top_view(envs, env_index)


def _sample_geom_surfaces(model: mujoco.MjModel, qpos: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Return the root body of each solid geom and points on its surface."""
    data, surfaces, kinds = mujoco.MjData(model), [], mujoco.mjtGeom
    data.qpos[:] = qpos
    mujoco.mj_kinematics(model, data)
    for geom in np.flatnonzero(model.geom_type != kinds.mjGEOM_PLANE.value):
        radius, half_length = model.geom_size[geom, :2]
        if model.geom_type[geom] == kinds.mjGEOM_SPHERE.value:
            points = radius * _SPHERE_POINTS
        elif model.geom_type[geom] == kinds.mjGEOM_CAPSULE.value:
            points = np.concatenate([radius * _SPHERE_POINTS + [0, 0, end * half_length] for end in (-1, 1)])
        else:
            points = model.geom_aabb[geom, :3] + model.geom_aabb[geom, 3:] * _CORNERS
        surfaces.append(
            (
                model.body_rootid[model.geom_bodyid[geom]],
                points @ data.geom_xmat[geom].reshape(3, 3).T + data.geom_xpos[geom],
            )
        )
    return surfaces


def _build_top_view(envs: NavigationEnv, env_index: int) -> Scene:
    task, env, shapes = envs.task_records[0], envs.env_states[env_index], []
    for item in range(1, task["first_body"]):
        kind, position = ItemKind(task["kind"][item]), env["position"][item]
        if kind == ItemKind.WALL:
            points = position + np.where(abs(position) > 1, 0.01, task["radius"][item]) * _CORNERS[:, :2]
        else:
            points = position + task["radius"][item] * _SPHERE_POINTS[: len(_CIRCLE_ANGLES), :2]
        shapes.append((kind.name.lower(), points))
    shapes.sort(key=lambda shape: shape[0] not in ("goal", "circle"))

    model = envs.model
    qpos = np.r_[env["qpos"][: task["nq"]], env["body_qpos"][: task["body_count"]].ravel()]
    for root, points in reversed(_sample_geom_surfaces(model, qpos)):
        if model.body_mocapid[root] < 0:
            shapes.append(("robot" if root == 1 else envs.task.items[-1].kind.name.lower(), points[:, :2]))
    return Scene(shapes, env["position"][0].copy(), np.zeros(2), max(envs.task.arena + 0.4, 2.0), envs.step_seconds)


def _build_side_view(envs: VelocityEnv, env_index: int) -> Scene:
    # The swimmer moves in the xy plane, so it is shown from above.
    axes = [0, 1] if envs.task.model == "swimmer" else [0, 2]
    shapes = [
        ("robot", points[:, axes]) for _, points in _sample_geom_surfaces(envs.model, envs.simulator.qpos[env_index])
    ]
    robot_position = shapes[0][1].mean(axis=0)
    marker_positions = np.arange(-3, 4) + np.floor(robot_position[0])
    markers = [("wall", np.array([x + 0.25, -0.02]) + [0.25, 0.02] * _CORNERS[:, :2]) for x in marker_positions]
    center = np.array([robot_position[0], robot_position[1] if axes == [0, 1] else 1.0])
    return Scene(markers + shapes, robot_position, center, 2.2, envs.step_seconds)
