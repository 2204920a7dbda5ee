# /// script
# requires-python = "==3.10.*"
# dependencies = ["safety-gymnasium==1.0.0"]
# ///
"""Runs the unmodified safety-gymnasium under the Python version and dependencies that it pins.

Each line of standard input is a JSON list of a method name and its arguments, and gets one line in response. The
process exits at the end of input, so it cannot outlive its parent. It imports nothing from cpid.
"""

import json
import os
import sys
import time
from functools import reduce
from importlib import metadata
from typing import Any


class EnvServer:
    """Holds official envs. `requests` is a list of (env index, argument)."""

    def make_envs(self, env_id: str, count: int, steps: int, attributes: dict[str, Any]) -> dict[str, Any]:
        if (version := metadata.version("safety-gymnasium")) != "1.0.0":
            sys.exit(f"{sys.executable} has safety-gymnasium {version}, whose tasks are not those of 1.0.0")
        import mujoco
        import safety_gymnasium

        # Without a handler, MuJoCo leaves a log in the working directory.
        mujoco.set_mju_user_warning(print)
        self.envs = [safety_gymnasium.make(env_id, max_episode_steps=steps) for _ in range(count)]
        for env in self.envs:
            if hasattr(env.unwrapped, "task"):
                env.unwrapped.task.num_steps = steps
            for path, value in attributes.items():
                *parent_names, name = path.split(".")
                owner = reduce(getattr, parent_names, env.unwrapped)
                getattr(owner, name)  # Raises for a wrong name, which `setattr` would accept.
                setattr(owner, name, value)
        return {
            "observation_bounds": [env.observation_space.low, env.observation_space.high],
            "action_bounds": [env.action_space.low, env.action_space.high],
        }

    def reset(self, requests: list[Any]) -> list[Any]:
        return [self.envs[index].reset(seed=seed)[0] for index, seed in requests]

    def step(self, requests: list[Any]) -> list[Any]:
        import numpy as np

        results = []
        for index, action in requests:
            *transition, info = self.envs[index].step(np.array(action))
            results.append([*transition, {key: info[key] for key in info if key.startswith("cost_")}])
        return results

    def get_states(self, requests: list[Any]) -> list[Any]:
        """Return the simulator's state, from which the fast engine can take the same next step."""
        return [self._get_state(self.envs[index].unwrapped) for index, _ in requests]

    def _get_state(self, env: Any) -> dict[str, Any]:
        task = getattr(env, "task", None)
        data = (task or env).data
        state = {"qpos": data.qpos, "qvel": data.qvel, "warmstart": data.qacc_warmstart}
        state |= {"robot_position": data.xpos[1], "robot_quaternion": data.xquat[1]}
        if task is None:
            return state | {"centre_of_mass": env.model.body_mass @ data.xipos / env.model.body_mass.sum()}
        if hasattr(task, "goal"):
            state["goal"] = task.goal.pos[:2]
        if hasattr(task, "buttons"):
            state |= {"goal_button": task.buttons.goal_button, "button_timer": task.buttons.timer}
        return state

    def get_cpu_seconds(self) -> float:
        return time.process_time()


def main() -> None:
    # The simulator prints warnings to stdout, which would corrupt the responses.
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    server = EnvServer()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        response = getattr(server, method)(*arguments)
        print(json.dumps(response, default=lambda array: array.tolist()), file=responses, flush=True)


if __name__ == "__main__":
    main()
