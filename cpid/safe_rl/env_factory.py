"""Creates a run's vector env, for training and for evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cpid import envs
from cpid.envs import catalog
from cpid.envs.batched import BatchedEnv
from cpid.envs.custom import CustomEnvSpec
from cpid.envs.vector_adapters import make_custom_vector_env
from cpid.safe_rl.config import ConstrainedConfig
from cpid.safe_rl.env_config import BuiltinEnvConfig, FunctionEnvConfig, GymEnvConfig
from cpid.safe_rl.settings import DeepRlSettings

type EnvFactory = BuiltinEnvFactory | CustomEnvFactory
"""Its envs leave resets to the caller, which therefore sees each final observation."""


@dataclass(frozen=True)
class BuiltinEnvFactory:
    name: str
    task_overrides: dict[str, float]
    engine: str | None
    python: str | None
    info_keys: Sequence[str] = ()

    @property
    def time_limit(self) -> float:
        return self.task_overrides.get("max_episode_steps", catalog.get_time_limit(self.name))

    @property
    def max_episode_cost(self) -> float:
        """On both engines a step's total cost, like each of its components, is 0 or 1."""
        return float(self.time_limit)

    def create_env(self, num_envs: int, threads: int, entropy: Sequence[int]) -> BatchedEnv:
        options = {"engine": self.engine, "threads": threads, "python": self.python, **self.task_overrides}
        env = envs.make_vec(self.name, num_envs, autoreset_mode="Disabled", **options)  # type: ignore[arg-type]
        env.select_info_keys(self.info_keys)
        return env


@dataclass(frozen=True)
class CustomEnvFactory:
    env_spec: CustomEnvSpec
    subprocesses: bool
    max_episode_cost = None
    """A user's env declares no bound."""

    def create_env(self, num_envs: int, threads: int, entropy: Sequence[int]) -> BatchedEnv:
        return make_custom_vector_env(self.env_spec, num_envs, self.subprocesses, entropy)


def create_env_factory(settings: DeepRlSettings) -> EnvFactory:
    """Return the factory of the env that `settings` name. Nothing is imported until it creates one."""
    env = settings.env
    if isinstance(env, BuiltinEnvConfig):
        return BuiltinEnvFactory(env.name, env.overrides, settings.engine, env.python, env.info_keys)
    assert isinstance(env, GymEnvConfig | FunctionEnvConfig)
    name, function = (env.id, None) if isinstance(env, GymEnvConfig) else (env.function, settings.get_function("env"))
    cost_options = list(settings.limits), isinstance(settings.algo, ConstrainedConfig), env.cost_key
    env_spec = CustomEnvSpec(name, env.kwargs, function, env.max_episode_steps, *cost_options, env.info_keys)
    return CustomEnvFactory(env_spec, env.subprocesses)


def reset_with_new_seeds(env: BatchedEnv, rng: np.random.Generator) -> np.ndarray:
    """Return the first observations. With `seed + i`, runs with neighboring seeds would share their layouts."""
    return env.reset(seed=rng.integers(2**32, size=env.num_envs).tolist())[0]
