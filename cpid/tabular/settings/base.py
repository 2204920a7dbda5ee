"""The settings that the algorithms for finite MDPs share."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from cpid.core.settings import NamedConfig, Number, Settings, define_setting, to_absolute_path
from cpid.tabular.planning.gain_rules import MAX_GAIN, VI_GAINS
from cpid.tabular.settings.environments import ChainWalkConfig, FiniteMdpConfig, GarnetConfig, is_policy_file
lazy from cpid.tabular.problems import compute_input_digests, load_problem

Gain = Annotated[Number, Field(ge=-MAX_GAIN, le=MAX_GAIN)]


class TabularConfig(Settings):
    """The config of any run on a finite MDP."""

    @model_validator(mode="after")
    def _set_garnet_seed(self) -> Self:
        if isinstance(self.env, GarnetConfig) and self.env.seed is None:
            self.env.seed = self.seed
        return self

    def compute_input_digests(self) -> dict[str, str]:
        """Return a short SHA-256 of each input outside the config: `env.path`, `env.id` or `algo.policy`."""
        return compute_input_digests(self.env, self.algo.policy if isinstance(self.algo, ValueAlgoConfig) else None)


class ValueAlgoConfig(NamedConfig):
    policy: Any = define_setting(
        None,
        "The policy to evaluate: an action, `uniform`, a list with an action or with probabilities for each "
        "state, or a CSV file. Default: action 0 on `ChainWalk` and `Garnet`, otherwise uniform.",
    )


class ValueConfig(TabularConfig):
    """The config of an algorithm that computes a policy's value function, or the optimal one."""

    algo: ValueAlgoConfig
    task: Literal["evaluation", "control"] = define_setting(
        "control", "`evaluation` or `control`; TD and Q-learning fix it."
    )

    @model_validator(mode="after")
    def _resolve_policy(self) -> Self:
        if isinstance(self.env, FiniteMdpConfig) and self.env.start is not None:
            raise ValueError(f"algo={self.algo.name} solves for every state, so env.start does not apply; remove it")
        policy = self.algo.policy
        if self.task == "control":
            if policy is not None:
                raise ValueError("algo.policy is the policy to evaluate; add task=evaluation")
        elif policy is None:
            self.algo.policy = 0 if isinstance(self.env, ChainWalkConfig | GarnetConfig) else "uniform"
        elif is_policy_file(policy):
            self.algo.policy = to_absolute_path(policy)
        return self

    def validate_inputs(self) -> None:
        load_problem(self)

    @property
    def initial_gains(self) -> tuple[float, ...]:
        """(kp, ki, kd) at the start of the run."""
        return VI_GAINS
