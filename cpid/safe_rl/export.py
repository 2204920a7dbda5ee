"""Exports an agent as an ONNX model."""

import io
import logging
import warnings
from contextlib import redirect_stdout
from importlib.util import find_spec

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiDiscrete
from torch import Tensor, nn

from cpid.core.errors import UserError
from cpid.safe_rl.agent import ActionScaling, Agent, AgentModule, encode_previous_actions
from cpid.safe_rl.config import ActionMode
from cpid.safe_rl.off_policy.policies import SquashedGaussianPolicy
from cpid.safe_rl.policy import CategoricalPolicy


class _ExportedAgent(nn.Module):
    """Returns an element of `action_space`, then its distribution if it samples, and then any next state."""

    def __init__(self, agent: Agent, action_space: Space, mode: ActionMode) -> None:
        super().__init__()
        self.network, self.policy, self.shape = AgentModule(agent), agent.policy, action_space.shape or ()
        arrays = agent.action_scaling or ()
        self.scaling = arrays and ActionScaling(*(torch.tensor(array, dtype=torch.float32) for array in arrays))
        start = action_space.start if isinstance(action_space, Discrete | MultiDiscrete) else 0
        self.start = torch.tensor(np.ravel(start), dtype=torch.int64)
        self.input_sizes = {"observation": len(agent.normalizer.mean)}
        optional_sizes = {
            "accumulated_cost": 0 if agent.cost_limits is None else len(agent.cost_limits),
            "action_mask": self.policy.mask_size,
            "state": agent.create_states(1).size,
        }
        self.input_sizes |= {name: size for name, size in optional_sizes.items() if size}
        self.is_stochastic = mode is ActionMode.STOCHASTIC
        distribution_names = (["mean", "std"] if self.scaling else ["probabilities"]) * self.is_stochastic
        self.output_names = ["action", *distribution_names, *["next_state"] * bool(self.policy.state_size)]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, *next_states = self.network(**dict(zip(self.input_sizes, inputs, strict=True)))
        actions, *distribution = self._sample(outputs) if self.is_stochastic else (self.policy.compute_modes(outputs),)
        if next_states:
            encoded = encode_previous_actions(self.policy, self.scaling or None, actions)
            next_states = [torch.cat([*next_states, encoded.float()], dim=1)]
        actions = self.scaling(actions) if self.scaling else actions + self.start
        return actions.reshape(-1, *self.shape), *distribution, *next_states

    def _sample(self, outputs: Tensor) -> tuple[Tensor, ...]:
        """Return the policy's actions, and the outputs that describe their distribution."""
        if isinstance(policy := self.policy, CategoricalPolicy):
            gumbel_noise = -torch.log(-torch.log(torch.rand_like(outputs)))
            return policy.compute_modes(outputs + gumbel_noise), policy.compute_probabilities(outputs)
        if isinstance(policy, SquashedGaussianPolicy):
            mean, log_std = policy.split_outputs(outputs)
            actions, moments = (mean + log_std.exp() * torch.randn_like(mean)).tanh(), (mean, log_std.exp())
        else:
            assert self.scaling
            distribution, (center, half_range, _, _) = policy.create_distribution(outputs), self.scaling
            actions = distribution.mean + distribution.stddev * torch.randn_like(outputs)
            moments = center + half_range * distribution.mean, half_range * distribution.stddev
        return actions, *(tensor.reshape(-1, *self.shape) for tensor in moments)


def export_onnx(agent: Agent, action_space: Space, mode: ActionMode) -> bytes:
    """Return a model with the inputs of `AgentModule.forward` that the agent needs, as float32 (batch, size).

    Its first output is `action`, in the action `mode`.
    """
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise UserError('--export needs the onnx extra; in the clone, run pip install ".[onnx]"')
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    module = _ExportedAgent(agent, action_space, mode)
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        try:
            program = torch.onnx.export(
                module.eval(),
                tuple(torch.zeros(3, size) for size in module.input_sizes.values()),
                input_names=list(module.input_sizes),
                output_names=module.output_names,
                dynamic_shapes=(({0: "batch"},) * len(module.input_sizes),),
            )
        except torch.onnx.OnnxExporterError as error:
            raise UserError(f"torch cannot export this run's network ({type(error).__name__})") from error
    assert program is not None
    model = program.model_proto
    # torch records each operation's source file, with its path on this machine.
    for node in model.graph.node:
        del node.metadata_props[:]
    model.metadata_props.add(key="action_mode", value=mode.value)
    return model.SerializeToString()
