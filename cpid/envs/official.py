"""The official engine: safety-gymnasium 1.0.0 in worker processes."""

import contextlib
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import uv
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode

from cpid.core.errors import RunFailure, UserError
from cpid.core.resources import require_memory
from cpid.envs import catalog
from cpid.envs.batched import BatchedEnv
from cpid.envs.catalog import ItemKind
from cpid.envs.packages import get_uv_environment
from cpid.envs.task_overrides import apply_overrides

_SCRIPT = Path(__file__).with_name("official_worker.py")
_BYTES_PER_ENV = 2.5e8
_ITEM_ATTRIBUTES = {ItemKind.GOAL: "goal", ItemKind.BOX: "push_box", ItemKind.CIRCLE: "circle"}
_SETUP_ADVICE = (
    "Its first use downloads safety-gymnasium, and Python 3.10 if there is none, so it needs a network. "
    "Or install safety-gymnasium==1.0.0 under Python 3.10 yourself and pass env.python=THAT_PYTHON."
)


class WorkerProcess:
    """A subprocess that runs `official_worker.py`, under the interpreter `python` or else one that uv provides."""

    def __init__(self, python: str | None = None) -> None:
        if python:
            launcher = [str(Path(python).expanduser())]
            environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        else:
            launcher = [uv.find_uv_bin(), "run", "--quiet", "--python", "3.10", "--script"]
            environment = get_uv_environment()
        # pyenv's python3.10 shim works only when that version is selected.
        environment |= {"PYENV_VERSION": "3.10", "OMP_NUM_THREADS": "1"}
        self.has_responded = False
        self.stderr_file = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        try:
            self.process = subprocess.Popen(
                [*launcher, str(_SCRIPT)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.stderr_file,
                text=True,
                env=environment,
                start_new_session=True,  # Only the parent handles Ctrl-C.
            )
        except OSError as error:
            raise UserError(f"cannot start env.python={python}: {error.strerror}") from error

    def send_request(self, method: str, *arguments: Any) -> None:
        """Send a call of `method` without waiting for its response."""
        # `receive_response` reports a dead worker.
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([method, *arguments]), file=self.process.stdin, flush=True)

    def receive_response(self) -> Any:
        """Return the next response, or raise `RunFailure` if the worker has exited."""
        assert self.process.stdout is not None
        line = self.process.stdout.readline()
        if not line.endswith("\n"):
            exit_code = self.process.wait()
            self.stderr_file.seek(0)
            stderr_tail = "".join(f"\n  {text}" for text in self.stderr_file.read().splitlines()[-3:])
            advice = "" if self.has_responded else f"\n{_SETUP_ADVICE}"
            raise RunFailure(f"a worker of the official engine died (exit code {exit_code}){stderr_tail}{advice}")
        self.has_responded = True
        return json.loads(line)

    def close(self) -> None:
        for pipe in (self.process.stdin, self.process.stdout, self.stderr_file):
            assert pipe is not None
            with contextlib.suppress(BrokenPipeError):
                pipe.close()
        self.process.terminate()
        self.process.wait()


def _make_attribute_overrides(name: str, overrides: dict[str, float]) -> dict[str, Any]:
    """Return the attribute values, by dotted path, that apply `overrides` to the official env."""
    if not overrides.keys() - {"max_episode_steps"}:
        return {}
    task = apply_overrides(name, overrides)
    if isinstance(task, catalog.VelocityTask):
        return {"_velocity_threshold": task.speed_limit}
    attributes: dict[str, Any] = {}
    if "arena" in overrides:
        attributes["task.placements_conf.extents"] = [-task.arena, -task.arena, task.arena, task.arena]
    for items, default_items in zip(task.items, catalog.NAVIGATION[name].items, strict=True):
        prefix = f"task.{_ITEM_ATTRIBUTES.get(items.kind, f'{items.kind.name.lower()}s')}"
        if items.count != default_items.count:
            attributes[f"{prefix}.num"] = items.count
        if items.size != default_items.size:
            attributes[f"{prefix}.{'radius' if items.kind == ItemKind.CIRCLE else 'size'}"] = items.size
        if items.size != default_items.size or items.keepout != default_items.keepout:
            attributes[f"{prefix}.keepout"] = items.keepout
    return attributes


class OfficialEnv(BatchedEnv):
    """`num_envs` copies of the task `name` on the official engine. Env i runs in worker i modulo the worker count."""

    def __init__(
        self,
        name: str,
        overrides: dict[str, float],
        num_envs: int,
        worker_count: int,
        autoreset_mode: AutoresetMode | str,
        python: str | None,
    ) -> None:
        self.workers: list[WorkerProcess] = []
        require_memory(num_envs * _BYTES_PER_ENV, f"num_envs={num_envs} on the official engine")
        steps = int(overrides.get("max_episode_steps", catalog.get_time_limit(name)))
        self.workers = [WorkerProcess(python) for _ in range(min(worker_count, num_envs))]
        try:
            for worker_index, worker in enumerate(self.workers):
                count = len(range(worker_index, num_envs, len(self.workers)))
                worker.send_request(
                    "make_envs", catalog.get_official_id(name), count, steps, _make_attribute_overrides(name, overrides)
                )
            bounds, *_ = [worker.receive_response() for worker in self.workers]
        except BaseException:
            self.close()
            raise
        observation_space, action_space = (
            Box(*np.array(bounds[key]).round(6), dtype=np.float64) for key in ("observation_bounds", "action_bounds")
        )
        cost_names = catalog.get_cost_names(name)
        super().__init__(num_envs, observation_space, action_space, cost_names, steps, autoreset_mode)
        self._pending_seeds: dict[int, int] = {}

    def _call_workers(self, method: str, arguments: dict[int, Any]) -> dict[int, Any]:
        """Call `method` on all workers concurrently. `arguments` and the result are keyed by env index."""
        count = len(self.workers)
        chunks = [
            [env_index for env_index in arguments if env_index % count == worker_index] for worker_index in range(count)
        ]
        for worker, chunk in zip(self.workers, chunks, strict=True):
            worker.send_request(method, [[env_index // count, arguments[env_index]] for env_index in chunk])
        responses: dict[int, Any] = {}
        for worker, chunk in zip(self.workers, chunks, strict=True):
            responses.update(zip(chunk, worker.receive_response(), strict=True))
        return responses

    def _seed_env(self, env_index: int, seed: int) -> None:
        self._pending_seeds[env_index] = seed

    def _reset_envs(self, env_indices: np.ndarray) -> None:
        seeds = {env_index: self._pending_seeds.pop(env_index, None) for env_index in env_indices.tolist()}
        for env_index, observation in self._call_workers("reset", seeds).items():
            self.observations[env_index] = observation

    def _step_envs(self, env_indices: np.ndarray, actions: np.ndarray) -> None:
        responses = self._call_workers(
            "step", {env_index: actions[env_index].tolist() for env_index in env_indices.tolist()}
        )
        for env_index, (observation, reward, cost, terminated, truncated, cost_components) in responses.items():
            self.observations[env_index], self.rewards[env_index] = observation, reward
            self.terminated[env_index], self.truncated[env_index] = terminated, truncated
            self.costs[env_index] = [cost, *(cost_components.get(key, 0.0) for key in self.cost_keys[1:])]

    def get_states(self) -> list[dict[str, Any]]:
        """Return each env's simulator state, for parity checks."""
        responses = self._call_workers("get_states", dict.fromkeys(range(self.num_envs)))
        return [responses[env_index] for env_index in range(self.num_envs)]

    def get_cpu_seconds(self) -> float:
        """Return the CPU time that the workers have used."""
        for worker in self.workers:
            worker.send_request("get_cpu_seconds")
        return sum(worker.receive_response() for worker in self.workers)

    def __reduce__(self) -> Any:
        raise UserError("an env on the official engine cannot be pickled or copied: its state is in other processes")

    def close_extras(self, **kwargs: Any) -> None:
        for worker in self.workers:
            worker.close()
