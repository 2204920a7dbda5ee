"""Every deep algorithm by name. A new one needs a module, an entry here, and `conf/algo/NAME.yaml`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from cpid.safe_rl.config import DeepRlConfig
from cpid.safe_rl.off_policy import config as sac
from cpid.safe_rl.updates import cpo, cup, focops, p3o, ppo, trpo
lazy from cpid.safe_rl.off_policy.sac import SoftActorCritic
lazy from cpid.safe_rl.on_policy.algorithm import OnPolicyAlgorithm

if TYPE_CHECKING:  # NamedTuple evaluates its annotations, which would trigger a lazy import of torch.
    from cpid.safe_rl.algorithm import Algorithm, AlgorithmArguments


def _create_on_policy_algorithm(arguments: AlgorithmArguments) -> Algorithm:
    return OnPolicyAlgorithm(arguments)


def _create_sac(arguments: AlgorithmArguments) -> Algorithm:
    return SoftActorCritic(arguments)


class AlgorithmSpec(NamedTuple):
    display_name: str
    config_class: type[DeepRlConfig]
    """Its base classes say whether the algorithm is constrained, and whether it has a multiplier."""
    create_algorithm: Callable[[AlgorithmArguments], Algorithm] = _create_on_policy_algorithm
    family: str = "on_policy"
    """The section of `conf/env/family/*.yaml` that holds its defaults."""
    accepts_custom_update_rule: bool = False
    supports_multiple_constraints: bool = True


ALGORITHMS = {
    "ppo": AlgorithmSpec("PPO", ppo.PpoConfig, accepts_custom_update_rule=True),
    "lagrangian": AlgorithmSpec("Lagrangian", ppo.PpoLagrangianConfig, accepts_custom_update_rule=True),
    "pid_lagrangian": AlgorithmSpec("PID-Lagrangian", ppo.PpoPidConfig, accepts_custom_update_rule=True),
    "trpo_lagrangian": AlgorithmSpec("TRPO-Lagrangian", trpo.TrpoLagrangianConfig),
    "trpo_pid": AlgorithmSpec("TRPO-PID", trpo.TrpoPidConfig),
    "cpo": AlgorithmSpec("CPO", cpo.CpoConfig, supports_multiple_constraints=False),
    "focops": AlgorithmSpec("FOCOPS", focops.FocopsConfig),
    "cup": AlgorithmSpec("CUP", cup.CupConfig),
    "p3o": AlgorithmSpec("P3O", p3o.P3oConfig),
    "sac": AlgorithmSpec("SAC", sac.SacConfig, _create_sac, "off_policy"),
    "sac_lagrangian": AlgorithmSpec("SAC-Lagrangian", sac.SacLagrangianConfig, _create_sac, "off_policy"),
    "sac_pid": AlgorithmSpec("SAC-PID", sac.SacPidConfig, _create_sac, "off_policy"),
}
