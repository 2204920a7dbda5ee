"""Settings of `lagrangian` and `pid_lagrangian` on finite MDPs."""

from typing import Any, Literal

from cpid.control.settings import IntegralControlConfig, MultiplierSettings, PidControlConfig
from cpid.core.settings import NamedConfig, NonNegative, Positive, PositiveInt, TrainingBudget, define_setting
from cpid.tabular.settings.base import TabularConfig
lazy from cpid.tabular.learning.constrained import ConstrainedMdpTrainer, compute_scales


class ConstrainedMdpAlgoConfig(IntegralControlConfig, NamedConfig):
    step_size: Positive = define_setting(8.0, "The maximum natural-gradient step, in normalized reward per step.")
    units: Literal["trade_off", "all_policies"] = define_setting(
        "trade_off",
        "How return and cost are normalized: by their change from the optimal policy to a low-cost one, or by their "
        "ranges over all policies, with the step sizes of version 0.1.",
    )


class PidConstrainedMdpAlgoConfig(PidControlConfig, ConstrainedMdpAlgoConfig):
    pass


class ConstrainedMdpConfig(MultiplierSettings, TabularConfig):
    """The config of `algo=lagrangian` on a finite MDP."""

    algo: ConstrainedMdpAlgoConfig
    cost_limit: NonNegative | None = define_setting(
        None, "d, the limit on discounted cost. Default: halfway from the minimum cost to the unconstrained optimum's."
    )
    max_iterations: PositiveInt = define_setting(2000, "Number of iterations.")

    def create_trainer(self, thread_count: int) -> Any:
        return ConstrainedMdpTrainer(self, thread_count)

    def validate_inputs(self) -> None:
        compute_scales(self)

    @property
    def kind(self) -> str:
        return "constrained"

    def get_budget(self) -> TrainingBudget:
        return TrainingBudget("iteration", self.max_iterations, "max_iterations")


class PidConstrainedMdpConfig(ConstrainedMdpConfig):
    """The config of `algo=pid_lagrangian` on a finite MDP."""

    algo: PidConstrainedMdpAlgoConfig
