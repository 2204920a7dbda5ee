"""An env whose action mask and info values are functions of its observation, and vector envs of it in each mode."""

from functools import partial

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

ENV_COUNT = 3
MULTI_DISCRETE = spaces.MultiDiscrete([[2, 3], [4, 2]], np.int32, start=[[-1, 5], [0, 2]])
_ACTION_SPACES = {"flat": MULTI_DISCRETE, "tuple": MULTI_DISCRETE, "box": spaces.Box(-1, 1, (1,))}


def list_allowed_options(counter, sizes):
    return [(np.arange(size) == counter % size).astype(np.int8) for size in sizes]


class CounterEnv(gymnasium.Env):
    """Observes a counter, which is also the reward, and allows one option of each choice. Episodes have random lengths.

    `masks` may have a `reset_mask` and a `step_mask`, which replace the valid ones.
    """

    observation_space = spaces.Box(0, np.inf, (1,), np.float64)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, form="discrete", final_mask="valid", is_strict=True, render_mode=None, **masks):
        self.form, self.final_mask, self.is_strict, self.masks = form, final_mask, is_strict, masks
        self.action_space, self.render_mode = _ACTION_SPACES.get(form, spaces.Discrete(3, start=-1)), render_mode
        self.sizes = MULTI_DISCRETE.nvec.ravel() if self.action_space is MULTI_DISCRETE else [3]

    def _create_info(self, source, scale=1):
        parts = [part * scale for part in list_allowed_options(self.counter, self.sizes)]
        mask = (tuple(parts[:2]), tuple(parts[2:])) if self.form == "tuple" else np.concatenate(parts)
        mask = self.masks.get(source, mask.tolist() if self.form == "list" else mask)
        return {} if mask is None else {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.counter, self.remaining_steps = map(int, self.np_random.integers([0, 2], [9, 6]))
        return np.array([self.counter], float), self._create_info("reset_mask")

    def step(self, action):
        if self.is_strict:
            assert self.action_space.contains(action)
            assert (np.ravel(action - self.action_space.start) == self.counter % np.array(self.sizes)).all()
        self.counter, self.remaining_steps = self.counter + 1, self.remaining_steps - 1
        state = "valid" if self.remaining_steps else self.final_mask
        info = {} if state == "absent" else self._create_info("step_mask", scale=state == "valid")
        # An int beside a float must not make Gymnasium's batch an integer array.
        half = self.counter / 2 if self.counter % 2 else self.counter // 2
        info |= {"cost": 1.0, "counter": self.counter, "half": half}
        terminated, truncated = (not self.remaining_steps and self.counter % 2 == parity for parity in (0, 1))
        return np.array([self.counter], float), float(self.counter), terminated, truncated, info

    def render(self):
        return np.full((8, 8, 3), self.counter, np.uint8)


class NoResetMask(VectorWrapper):
    """Overriding `reset` makes cpid rely on the autoreset."""

    def reset(self, **arguments):
        return self.env.reset(**arguments)


class LegacyFinalInfo(VectorWrapper):
    """Has an array of dicts as final_info, like Gymnasium before 1.0."""

    def step(self, actions):
        *outputs, info = self.env.step(actions)
        if final := info.get("final_info"):
            keys = [key for key in final if not key.startswith("_")]
            info["final_info"] = [
                {key: final[key][index] for key in keys if final[f"_{key}"][index]} or None
                for index in range(self.num_envs)
            ]
        return *outputs, info


def create_sync_env(mode, wrapper, make_env):
    return wrapper(SyncVectorEnv([make_env] * ENV_COUNT, autoreset_mode=mode))


VECTORIZERS = {
    "disabled": partial(create_sync_env, AutoresetMode.DISABLED, VectorWrapper),
    "next_step": partial(create_sync_env, AutoresetMode.NEXT_STEP, VectorWrapper),
    "next_step_autoreset": partial(create_sync_env, AutoresetMode.NEXT_STEP, NoResetMask),
    "same_step": partial(create_sync_env, AutoresetMode.SAME_STEP, VectorWrapper),
    "same_step_legacy": partial(create_sync_env, AutoresetMode.SAME_STEP, LegacyFinalInfo),
}
gymnasium.register("Counter-v0", CounterEnv)
