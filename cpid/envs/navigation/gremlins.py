"""Each gremlin is welded to a mocap body that moves on the same circle, relative to its own initial position.

All undisturbed gremlins therefore follow one path, which is simulated once. The solver gets only those off that path.
"""

from functools import cache

import mujoco
import numpy as np

from cpid.envs.catalog import ItemGroup
from cpid.envs.navigation.model import add_body
from cpid.envs.navigation.state import SUBSTEPS

_PATH_RADIUS = 0.35


def _compute_mocap_offsets(items: ItemGroup, times: np.ndarray) -> np.ndarray:
    """Return the mocap body's (x, y, z) at `times`, relative to the initial position. It lifts the gremlin off the
    floor.
    """
    return np.stack(
        [_PATH_RADIUS * np.sin(times), _PATH_RADIUS * np.cos(times), np.full_like(times, 2 * items.size)], -1
    )


@cache
def simulate_undisturbed_path(items: ItemGroup, timestep: float, integrator: int, steps: int) -> np.ndarray:
    """Return the path of an undisturbed gremlin, shaped (steps + 1, 9 + 3 * SUBSTEPS).

    A row has its offset from the initial position, its velocity and its acceleration, then the mocap body's offset in
    each substep of the next step.
    """
    spec = mujoco.MjSpec()
    spec.option.timestep, spec.option.integrator = timestep, integrator
    add_body(spec, items, "gremlin")
    model = spec.compile()
    data, path = mujoco.MjData(model), np.zeros((steps + 1, 9 + 3 * SUBSTEPS))
    data.qpos[2] = path[0, 2] = items.size
    path[:-1, 9:] = _compute_mocap_offsets(items, np.arange(steps * SUBSTEPS) * timestep).reshape(steps, -1)
    for step in range(steps):
        for offset in path[step, 9:].reshape(SUBSTEPS, 3):
            data.mocap_pos[0] = offset
            mujoco.mj_step(model, data)
        path[step + 1, :9] = *data.qpos[:3], *data.qvel[:3], *data.qacc_warmstart[:3]
    return path
