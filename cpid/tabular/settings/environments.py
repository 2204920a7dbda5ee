"""The `env` section, for each kind of finite MDP."""

from typing import Any, Self

from pydantic import field_validator, model_validator

from cpid.core.settings import (
    Fraction,
    Gym,
    NamedConfig,
    NonNegative,
    NonNegativeInt,
    Number,
    PositiveInt,
    define_setting,
    to_absolute_path,
)


class FiniteMdpConfig(NamedConfig):
    start: dict[int | float | str, NonNegative] | int | float | str | None = define_setting(
        None, "For the constrained algos, the initial state, or weights such as `{0:1,5:3}`. Default: uniform."
    )


class ChainWalkConfig(FiniteMdpConfig):
    states: PositiveInt = define_setting(50, "States on the ring, at least 3.")
    forward: Fraction = define_setting(0.7, "Probability that action 0 moves +1. Action 1 is its mirror image.")
    backward: Fraction = define_setting(0.1, "Probability that it moves −1; otherwise it stays.")
    rewards: dict[NonNegativeInt, Number] | None = define_setting(
        None, "Rewards by state, as in `{10:-1,40:1}`. Default: −1 at 10, and +1 ten before the end."
    )
    reward_on_arrival: bool = define_setting(False, "Reward the next state instead of the current one.")

    @model_validator(mode="after")
    def _validate_chain(self) -> Self:
        if self.states < 3:
            raise ValueError("env.states must be at least 3")
        if self.forward + self.backward > 1 + 1e-12:
            raise ValueError("env.forward and env.backward must sum to at most 1")
        if self.rewards and max(self.rewards) >= self.states:
            raise ValueError(f"env.rewards names state {max(self.rewards)}, but the last state is {self.states - 1}")
        return self


class GarnetConfig(FiniteMdpConfig):
    states: PositiveInt = define_setting(50, "Number of states.")
    actions: PositiveInt = define_setting(4, "Number of actions.")
    branching: PositiveInt = define_setting(3, "Number of next states of each state-action pair.")
    rewarded: PositiveInt | None = define_setting(None, "Number of states with a nonzero reward. Default: a tenth.")
    seed: NonNegativeInt | None = define_setting(None, "Seed of the random MDP. Default: the run's `seed`.")

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        if max(self.branching, self.rewarded or 0) > self.states:
            raise ValueError("env.branching and env.rewarded must be at most env.states")
        return self


class CliffWalkConfig(FiniteMdpConfig):
    pass


class GridConfig(FiniteMdpConfig):
    side: PositiveInt = define_setting(10, "Cells along each edge.")
    slip: Fraction = define_setting(0.2, "Probability of moving in one of the three other directions.")


class MdpFileConfig(FiniteMdpConfig):
    path: str = define_setting(..., "A CSV or `.npz` file.")
    actions_first: bool | None = define_setting(
        None, "Whether an `.npz` file's arrays are (A, S, S), not (S, A, S). Required if S = A."
    )

    @field_validator("path")
    @classmethod
    def _make_path_absolute(cls, path: str) -> str:
        return to_absolute_path(path)


def is_policy_file(policy: Any) -> bool:
    """Return whether the `algo.policy` value `policy` is a file path."""
    return isinstance(policy, str) and policy.lower().endswith((".csv", ".tsv", ".txt"))


ENVS: dict[str, type[NamedConfig]] = {
    "ChainWalk": ChainWalkConfig,
    "Garnet": GarnetConfig,
    "CliffWalk": CliffWalkConfig,
    "Grid": GridConfig,
    "MdpFile": MdpFileConfig,
    "Gym": Gym,
}
