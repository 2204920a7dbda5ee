"""What the trainer requires of an algorithm, and what it provides to construct one."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from gymnasium import Space

from cpid.control.constraint import Constraint
from cpid.core.components import ComponentSpec
from cpid.core.errors import UserError
from cpid.safe_rl.config import DeepRlConfig
from cpid.safe_rl.cost_estimator import EpisodeEstimate
from cpid.safe_rl.networks import NetworkFactory
from cpid.safe_rl.normalizer import Normalizer
from cpid.safe_rl.off_policy.replay import ReplayBuffer
from cpid.safe_rl.policy import Policy
from cpid.safe_rl.rollout import Rollout
from cpid.safe_rl.schedule import Phase


class AlgorithmArguments(NamedTuple):
    config: DeepRlConfig
    discount: float
    device: torch.device
    create_network: NetworkFactory
    custom_update_rule: ComponentSpec | None
    input_size: int
    """Of the networks, so without the action mask."""
    mask_size: int
    action_space: Space
    """Flat: a one-dimensional Box, or Discrete or MultiDiscrete from 0. Its bounds are those of the action scaling."""
    cost_names: Sequence[str]
    rng: np.random.Generator
    executor: Executor | None
    """A further thread for a part of the update, unless the run is limited to one."""


class UpdateMetrics(NamedTuple):
    """Columns of `metrics.csv`, in order."""

    by_constraint: list[dict[str, Any]]
    """They follow each constraint's own columns, and get its suffix."""
    groups: list[dict[str, Any]]
    """The rest, grouped by source. A name that occurs twice is an error."""


class Algorithm(Protocol):
    """Owns the trained networks and their optimizers. `update` may run while the agent acts with a copy of `policy`."""

    @property
    def policy(self) -> Policy: ...

    @property
    def replay_buffer(self) -> ReplayBuffer | None:
        """Its rows are stored beside the checkpoint."""

    def update(
        self,
        rollout: Rollout,
        constraints: Sequence[Constraint],
        estimate: EpisodeEstimate | None,
        phase: Phase,
        normalizer: Normalizer,
    ) -> UpdateMetrics:
        """Learn from `rollout`. `estimate` is None while the cost is unknown or must be ignored.

        `normalizer` is the agent's latest, and does not change during the update.
        """

    def get_critic_weights(self) -> dict[str, Any]:
        """Return the critics' arrays, for a snapshot."""

    def load_critic_weights(self, weights: Mapping[str, Any], cost_names: Sequence[str]) -> None:
        """Load the reward's critic, and those of the `cost_names` that this run has too."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state other than the policy's and the critics' weights."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def find_device(name: str) -> torch.device:
    """Return the torch device called `name`, or raise if it cannot be used."""
    device = torch.device(name)
    if device.type == "cuda":
        if (device.index or 0) >= (count := torch.cuda.device_count()):
            cause = (
                f"torch finds {count} GPUs here" if torch.version.cuda else "this build of torch has no CUDA support"
            )
            raise UserError(f"device={name} is absent: {cause}; add device=cpu")
        # The count comes from the driver, which also lists GPUs that this torch cannot use.
        try:
            torch.ones(1, device=device).add_(1).item()
        except (RuntimeError, AssertionError) as error:
            raise UserError(f"device={name} cannot start: {str(error).splitlines()[0]}; add device=cpu") from error
    return device
