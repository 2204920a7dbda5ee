"""The base classes and field types of every trainer's settings."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PrivateAttr,
    SerializeAsAny,
)

from cpid.core.components import OBJECT_KEY, TARGET_KEY, ComponentSpec
from cpid.core.errors import UserError
from cpid.core.files import dump_yaml, parse_yaml
from cpid.core.secrets import mask_credentials, resolve_references

INPUT_DIGESTS = "input_digests"


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


Number = Annotated[float, BeforeValidator(_reject_boolean)]
NonNegative = Annotated[Number, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
FractionBelowOne = Annotated[Number, Field(ge=0, lt=1)]
NonNegativeInt = Annotated[int, BeforeValidator(_reject_boolean), Field(ge=0)]
PositiveInt = Annotated[int, BeforeValidator(_reject_boolean), Field(ge=1)]
CoercedStr = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value)]


def _require_target(settings: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(settings.get(TARGET_KEY, settings.get(OBJECT_KEY)), str):
        raise ValueError(f"needs {TARGET_KEY}, the class to instantiate, such as my_module.MyClass")
    return settings


ComponentConfig = Annotated[dict[str, Any], AfterValidator(_require_target)]
_LoggerConfig = Annotated[dict[str, Any], PlainSerializer(lambda config: mask_credentials(config, "logger"))]


def define_setting(default: Any, description: str) -> Any:
    """Return a pydantic field with this `default` (`...` if required) and the `description` for docs/settings.md."""
    return Field(default, description=description)


def to_absolute_path(path: str) -> str:
    """Return `path` as an absolute path, because a run may be resumed from another working directory."""
    return str(Path(path).expanduser().absolute())


class ConfigModel(BaseModel):
    """A validated group of settings, which rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, validate_default=True, defer_build=True)

    def set_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Set each setting named in `defaults` that is None to its value there."""
        for name, default in defaults.items():
            if getattr(self, name) is None:
                setattr(self, name, default)


class NamedConfig(ConfigModel):
    """The `algo` or `env` section."""

    name: str


class Gym(NamedConfig):
    """The `env` section for an env in Gymnasium's registry."""

    id: str = define_setting(..., "A Gymnasium id, or `module:id` to import the module first.")
    kwargs: dict[str, Any] = define_setting({}, "Arguments of its constructor, as in `env.kwargs.map_name=8x8`.")


class TrainingBudget(NamedTuple):
    """A run ends at the latest when the metrics column `column` reaches `total`."""

    column: str
    total: int
    length_key: str | None
    """The name of the setting that extends the run on resume, if there is one."""
    may_end_early: bool = False


class Settings(ConfigModel):
    """Every setting of a run. Each algo has a subclass."""

    algo: NamedConfig
    env: SerializeAsAny[NamedConfig]
    seed: NonNegativeInt = define_setting(0, "Seeds everything that is random.")
    discount: FractionBelowOne = define_setting(0.99, "γ.")
    threads: PositiveInt | None = define_setting(
        None, "Cores to use. Default: all, or in a sweep the cores divided by the concurrent jobs."
    )
    label: CoercedStr | None = define_setting(None, "The method's name in tables and figures.")
    logger: _LoggerConfig | None = define_setting(
        None, "A dashboard: `tensorboard` or `wandb`. The CSV is always written."
    )
    input_digests: dict[str, str] = Field(default_factory=dict, exclude_if=lambda digests: not digests)
    """Content hashes of the inputs outside the config when the run was created, by the setting that names each."""

    _functions: dict[str, Callable[..., Any]] = PrivateAttr(default_factory=dict)

    def attach_functions(self, functions: Mapping[str, Callable[..., Any]]) -> Self:
        """Store the Python objects passed to `cpid.train`, by argument name, and return `self`."""
        self._functions = dict(functions)
        return self

    def get_function(self, role: str) -> Callable[..., Any]:
        """Return the Python object passed to `cpid.train` as the argument named `role`."""
        if role not in self._functions:
            raise UserError(
                f"this run's {role} was a Python object, so it resumes only through cpid.train, "
                "with the same objects and folder=. cpid.load_policy loads its policy without them"
            )
        return self._functions[role]

    def get_component(self, role: str) -> ComponentSpec | None:
        """Return the custom component for `role` (`multiplier`, `update` or `network`), or None for the built-in."""
        config = dict(self).get(role)
        return (
            ComponentSpec(role, config, self.get_function(role) if OBJECT_KEY in config else None) if config else None
        )

    def resolve_secrets(self) -> Self:
        """Return a copy with the secrets in the arguments of the env and the components. It must not be stored."""
        values = dict(self)
        update = {
            role: resolve_references(values[role], role)
            for role in ("multiplier", "update", "network")
            if values.get(role)
        }
        if kwargs := dict(self.env).get("kwargs"):
            update["env"] = self.env.model_copy(update={"kwargs": resolve_references(kwargs, "env.kwargs")})
        return self.model_copy(update=update)

    def compute_input_digests(self) -> dict[str, str]:
        """Return a content hash of each file or table that defines the problem, by the setting that names it."""
        return {}

    def validate_inputs(self) -> None:
        """Raise if a file, env or component that these settings name is invalid."""

    def create_trainer(self, thread_count: int) -> Any:
        """Return the `TrainerProtocol` that runs these settings. Subclasses import it lazily."""
        raise NotImplementedError

    @property
    def kind(self) -> str:
        """The type of run, for plots and tables: deep, constrained, planning, study or sampled."""
        raise NotImplementedError

    def get_budget(self) -> TrainingBudget:
        """Return the length of the run."""
        raise NotImplementedError

    def to_config(self) -> dict[str, Any]:
        """Return the config that the run directory stores, as it reads back from YAML."""
        return parse_yaml(dump_yaml({"kind": self.kind, **self.model_dump()}))
