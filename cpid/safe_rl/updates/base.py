"""What an update rule provides, and base classes for the built-in ones."""

from dataclasses import dataclass
from typing import Any, Protocol

lazy from cpid.safe_rl.updates.interface import Update
lazy from cpid.safe_rl.updates.trust_region import TrustRegion


class UpdateRule(Protocol):
    """Constructed from its own arguments alone. docs/own-parts.md lists its optional members."""

    def improve(self, update: Update) -> None:
        """Change the parameters of `update.policy`."""


class StatelessRule:
    """A rule that carries nothing from one update to the next."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


@dataclass
class TrustRegionRule(StatelessRule):
    """The arguments of a second-order rule, which mean the same as the `algo` settings of those names."""

    kl_limit: float = 0.01
    cg_iterations: int = 10
    damping: float = 0.1
    fisher_samples: int = 4096

    def create_trust_region(self, update: Update) -> TrustRegion:
        """Return the region around `update.policy`. Its radius decays as a learning rate does."""
        return TrustRegion(update, self.kl_limit * update.decay, self.cg_iterations, self.damping, self.fisher_samples)
