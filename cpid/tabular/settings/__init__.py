"""The config class of each algo and env for finite MDPs, by name."""

from cpid.core.settings import Settings
from cpid.tabular.settings import constrained, planning, td_learning
from cpid.tabular.settings.environments import ENVS

__all__ = ["ALGOS", "ENVS"]

ALGOS: dict[str, type[Settings]] = {
    "policy_iteration": planning.PlanningConfig,
    "vi": planning.ValueIterationConfig,
    "pid_vi": planning.PidViConfig,
    "lagrangian": constrained.ConstrainedMdpConfig,
    "pid_lagrangian": constrained.PidConstrainedMdpConfig,
    "td": td_learning.TdConfig,
    "pid_td": td_learning.PidTdConfig,
    "q_learning": td_learning.TdConfig,
    "pid_q_learning": td_learning.PidTdConfig,
}
