"""`algo.head_start` for a multiplier rule that has no integral to absorb it."""

from dataclasses import dataclass

_DECAY_FRACTION = 0.25


@dataclass
class DecayingOffset:
    """An offset to λ that falls linearly to 0, over a quarter of the run that remains at the rule's first update."""

    initial_value: float
    value: float
    initial_progress_remaining: float | None = None

    def decay_value(self, progress_remaining: float) -> None:
        """Lower `value` to what is left at `progress_remaining`, the fraction of `total_steps` still to come."""
        self.initial_progress_remaining = self.initial_progress_remaining or progress_remaining
        elapsed = (1 - progress_remaining / self.initial_progress_remaining) / _DECAY_FRACTION
        # Extending a run raises progress_remaining, which must not restore the offset.
        self.value = min(self.value, self.initial_value * max(1 - elapsed, 0.0))

    def state_dict(self) -> dict[str, float | None]:
        return {"value": self.value, "initial_progress_remaining": self.initial_progress_remaining}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.value, self.initial_progress_remaining = state["value"], state["initial_progress_remaining"]
