"""Creates a run's replaceable components, built-in or the user's, from its settings."""

from contextlib import closing
from functools import partial

import numpy as np
import torch
from torch import nn

from cpid.control.constraint import Constraint
from cpid.control.pid import PIDMultiplier
from cpid.core.components import ComponentSpec
from cpid.core.errors import UserError
from cpid.core.rng import GlobalGenerators
from cpid.envs import catalog
from cpid.safe_rl.config import PredictionConfig
from cpid.safe_rl.env_config import GymEnvConfig
from cpid.safe_rl.env_factory import create_env_factory
from cpid.safe_rl.lstm import Lstm
from cpid.safe_rl.networks import Mlp, NetworkFactory
from cpid.safe_rl.normalizer import Normalizer
from cpid.safe_rl.on_policy.config import OnPolicyConfig
from cpid.safe_rl.sequences import get_state_size
from cpid.safe_rl.settings import DEFAULT_COST_LIMIT, DeepRlSettings, LagrangianSettings


def create_constraint(settings: DeepRlSettings, limit: float) -> Constraint:
    """Return the constraint for one `limit`. Its λ stays 0 under an algorithm that has no multiplier."""
    if not isinstance(settings, LagrangianSettings):
        return Constraint(PIDMultiplier(kp=0.0, ki=0.0, kd=0.0, cost_limit=limit), limit)
    config = settings.algo
    gain_scale = DEFAULT_COST_LIMIT / limit if config.scale_gains and limit else 1.0
    predict = isinstance(config, PredictionConfig) and config.predict
    return settings.create_constraint(limit, gain_scale, predict, config.head_start)


def create_normalizer(settings: DeepRlSettings, input_size: int) -> Normalizer:
    task = catalog.NAVIGATION.get(settings.env.name)
    return Normalizer(input_size, task.get_obstacle_columns(input_size) if task else [], settings.algo.lidar_power)


def get_observed_limits(settings: DeepRlSettings) -> np.ndarray | None:
    """Return an agent's `cost_limits`."""
    return np.array(list(settings.limits.values())) if settings.observes_accumulated_cost else None


def get_network_factory(settings: DeepRlSettings) -> NetworkFactory:
    if component := settings.get_component("network"):
        return partial(_create_custom_network, component)
    config = settings.algo
    if isinstance(config, OnPolicyConfig) and config.lstm_size:
        return partial(Lstm, hidden_sizes=config.hidden_sizes, activation=config.activation, lstm_size=config.lstm_size)
    return partial(Mlp, hidden_sizes=config.hidden_sizes, activation=config.activation)


def _create_custom_network(component: ComponentSpec, inputs: int, outputs: int) -> nn.Module:
    network = component.build_component([], inputs=inputs, outputs=outputs)
    if not isinstance(network, nn.Module):
        raise UserError(f"the {component} must be a torch.nn.Module, not {type(network).__name__}")
    state_size = get_state_size(network)
    with torch.no_grad():
        result = network.eval()(*(torch.zeros(3, size) for size in (inputs, state_size) if size))
    tensors = result if state_size and isinstance(result, tuple) else [result]
    shapes = [tuple(tensor.shape) if isinstance(tensor, torch.Tensor) else None for tensor in tensors]
    if shapes != [(3, size) for size in (outputs, state_size) if size]:
        state = f" and (batch, {state_size})" if state_size else ""
        raise UserError(
            f"the {component} must map (batch, {inputs}){state} to (batch, {outputs}){state}, "
            f"but a batch of 3 gave {' and '.join(map(str, shapes))}"
        )
    return network


def validate_components(settings: DeepRlSettings) -> None:
    """Raise if the user's env or one of their components is invalid."""
    with GlobalGenerators(settings.seed):
        for limit in settings.limits.values():
            create_constraint(settings, limit)
        if component := settings.get_component("update"):
            component.build_component(["improve"])
        if component := settings.get_component("network"):
            component.bind_arguments(inputs=1, outputs=1)
        if isinstance(settings.env, GymEnvConfig):
            env_spec = create_env_factory(settings).env_spec  # type: ignore[union-attr]
            with closing(env_spec.make_wrapped_env([settings.seed])) as env:
                env.reset(seed=settings.seed)
                env.step(env.sample_action())
