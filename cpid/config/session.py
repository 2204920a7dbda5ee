"""Initializes Hydra on the user's config directories and the built-in one, and restores its global state afterwards."""

import copy
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from cpid.config.directory_source import SCHEME, DirectoryConfigSource
from cpid.config.layers import COMPONENT_GROUPS
from cpid.config.overrides import SWEEPER_ADVICE, parse_overrides, quote_value
from cpid.core.errors import UserError
from cpid.core.files import parse_yaml
from cpid.runs.run_directory import CONFIG_FILE, SUMMARY_FILE, RunDirectory

GROUPS = ("algo", "env", "gains", *COMPONENT_GROUPS, "experiment")
BUILTIN_PRIMARY, USER_PRIMARY = "cpid_config", "cpid_user_config"
"""The names of the primary config: `conf/config.yaml` alone, and merged with the file that `--config-name` names."""
SCRATCH_KEY = "cpid_node"
"""The key under which a value is attached to a config to resolve its interpolations."""
VERSION_BASE = "1.3"
_HYDRA_LOCK = threading.RLock()


@dataclass
class _CompositionCache:
    """One composition takes about 0.1 s, so jobs share the results, and must not modify them."""

    options: dict[str, list[str]] = field(default_factory=dict)
    configs: dict[tuple[str, ...], DictConfig] = field(default_factory=dict)
    values: dict[tuple[str, ...], dict[str, Any]] = field(default_factory=dict)


_BUILTIN_CACHE = _CompositionCache()
"""Shared by the sessions that read only the installed config files."""


class Session:
    """Composes configs with Hydra. Its methods require the context of `activate_hydra`."""

    def __init__(
        self, config_dirs: Sequence[Path] = (), config_name: str | None = None, hydra_overrides: Sequence[str] = ()
    ) -> None:
        """The parameters hold `--config-dir`, `--config-name` and the overrides of Hydra's own settings."""
        self.config_dirs = [directory.expanduser().absolute() for directory in config_dirs]
        if missing := [directory for directory in self.config_dirs if not directory.is_dir()]:
            raise UserError(f"--config-dir {missing[0]} is not a directory")
        self.config_name = config_name
        self.hydra_overrides = [text for text in hydra_overrides if not text.lstrip("+").startswith("hydra.searchpath")]
        self.searchpath = parse_overrides(set(hydra_overrides) - set(self.hydra_overrides)).get(
            "hydra.searchpath", [None]
        )[0]
        self.saved_config: dict[str, Any] | None = None
        """The config of the run that `--config-name` repeats."""
        self.user_config: dict[str, Any] | None = None
        """The primary config that `--config-name` names, if it is not a saved run's."""
        self._cache = _CompositionCache()

    @contextmanager
    def activate_hydra(self, initialize: bool = True) -> Iterator[Session]:
        """Activate the session, and convert Hydra's errors to `UserError`. The caller may itself be a Hydra app."""
        with _HYDRA_LOCK:
            singletons = ((GlobalHydra(), "hydra"), (HydraConfig(), "cfg"), (VersionBase(), "version_base"))
            previous_state = [(singleton, name, getattr(singleton, name)) for singleton, name in singletons]
            GlobalHydra.instance().clear()
            try:
                self._store_primary_configs()
                if initialize:
                    hydra.initialize(config_path=None, job_name="cpid", version_base=VERSION_BASE)
                yield self
            except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
                lines = str(error).splitlines() or str(error.__cause__).splitlines()
                lines = [line for line in lines if line.strip() and SCRATCH_KEY not in line]
                raise UserError("\n".join(lines[: 4 if isinstance(error, yaml.YAMLError) else 2])) from error
            finally:
                for name in (BUILTIN_PRIMARY, USER_PRIMARY):
                    ConfigStore.instance().repo.pop(f"{name}.yaml", None)
                for singleton, name, value in previous_state:
                    setattr(singleton, name, value)

    def _store_primary_configs(self) -> None:
        """They go in the `ConfigStore` because Hydra looks up the primary config before it reads `hydra.searchpath`."""
        builtin = parse_yaml(resources.files("cpid.conf").joinpath(CONFIG_FILE).read_bytes())
        self._read_named_config()
        merged = _merge_primary_configs(builtin, self.user_config or {})
        file_searchpath = merged["hydra"].pop("searchpath", [])
        entries = file_searchpath if self.searchpath is None else self.searchpath
        if not isinstance(entries, list):
            raise UserError("hydra.searchpath takes a list, as in hydra.searchpath=[file://my_conf]")
        # The directory of a repeated run has no config groups, and omitting it allows the shared cache.
        directories = [path for path in self.config_dirs if not self.saved_config or _has_config_groups(path)]
        if entries := [*map(str, directories), *map(str, OmegaConf.create(entries))]:
            Plugins.instance().register(DirectoryConfigSource)
        else:
            self._cache = _BUILTIN_CACHE
        # The user's entries come first, so that a user's file overrides a built-in one of the same name.
        searchpath = [*map(_convert_searchpath_entry, entries), "pkg://cpid.conf"]
        for name, node in ((BUILTIN_PRIMARY, builtin), (USER_PRIMARY, merged)):
            ConfigStore.instance().store(name, node | {"hydra": node["hydra"] | {"searchpath": searchpath}})

    def _read_named_config(self) -> None:
        if self.config_name is None:
            return
        name = self.config_name if self.config_name.endswith(".yaml") else f"{self.config_name}.yaml"
        path = next((directory / name for directory in self.config_dirs if (directory / name).is_file()), None)
        if path is None:
            if name != CONFIG_FILE:
                raise UserError(f"--config-name {self.config_name}: no --config-dir contains {name}")
            return
        content: Any = OmegaConf.to_container(OmegaConf.load(path))
        if not isinstance(content, dict):
            raise UserError(f"{path} must hold a mapping of settings, not a list")
        if name == CONFIG_FILE and ("format" in content or (path.parent / SUMMARY_FILE).exists()):
            self.saved_config = RunDirectory(path.parent).read_config()
        else:
            self.user_config = content

    def list_options(self, group: str) -> list[str]:
        """Return the names of the files in a config group."""
        if group not in self._cache.options:
            loader = GlobalHydra.instance().config_loader()
            self._cache.options[group] = loader.get_group_options(group, config_name=BUILTIN_PRIMARY)
        return self._cache.options[group]

    def compose(
        self, groups: Mapping[str, str], primary: str = USER_PRIMARY, hydra_overrides: Sequence[str] = ()
    ) -> DictConfig:
        """Return the config, with its `hydra` node, for an option by group. The result must not be modified."""
        primary = primary if self.user_config else BUILTIN_PRIMARY
        overrides = [*(f"{group}={quote_value(option)}" for group, option in groups.items()), *hydra_overrides]
        if any("slurm" in text or "submitit" in text for text in hydra_overrides) and not find_spec("submitit"):
            raise UserError('this launcher needs the slurm extra; in the clone, run pip install ".[slurm]"')
        if (key := (primary, *overrides)) not in self._cache.configs:
            try:
                self._cache.configs[key] = hydra.compose(primary, overrides, return_hydra_config=True)
            except hydra.errors.MissingConfigException as error:
                if (error.missing_cfg_file or "").startswith("hydra/sweeper/"):
                    raise UserError(SWEEPER_ADVICE) from error
                raise
            if self._cache.configs[key].hydra.runtime.choices["hydra/sweeper"] != "basic":
                del self._cache.configs[key]
                raise UserError(SWEEPER_ADVICE)
        return self._cache.configs[key]

    def compose_values(self, groups: Mapping[str, str], primary: str = USER_PRIMARY) -> dict[str, Any]:
        """Return the result of `compose` as a dict without the `hydra` node. It must not be modified."""
        if (key := (primary, *map("=".join, groups.items()))) not in self._cache.values:
            self._cache.values[key] = to_dict(self.compose(groups, primary))
        return self._cache.values[key]

    def load_family(self, name: str) -> dict[str, Any]:
        """Return the contents of `env/family/NAME.yaml`, merged with its defaults list."""
        if name not in (options := self.list_options("env/family")):
            raise UserError(f"unknown env.family {name}; choose from {', '.join(options)}")
        if (key := ("family", name)) not in self._cache.configs:
            override = f"+env/family@family={quote_value(name)}"
            self._cache.configs[key] = hydra.compose(BUILTIN_PRIMARY, [override]).family
        return to_dict(self._cache.configs[key])


def is_builtin_option(group: str, option: str) -> bool:
    """Return whether cpid ships the file `conf/GROUP/OPTION.yaml`."""
    return resources.files("cpid.conf").joinpath(group, f"{option}.yaml").is_file()


def to_dict(node: DictConfig) -> dict[str, Any]:
    """Return a copy of a composed config without its `hydra` node, with interpolations unresolved."""
    return OmegaConf.to_container(OmegaConf.masked_copy(node, [str(key) for key in node if key != "hydra"]))  # type: ignore[return-value]


def _has_config_groups(directory: Path) -> bool:
    return any((directory / group).is_dir() for group in (*GROUPS, "hydra"))


def _convert_searchpath_entry(entry: str) -> str:
    """Return the search path entry that reads `entry` through `DirectoryConfigSource`, if it is a directory."""
    directory: Any = None
    if entry.startswith("pkg://"):
        with suppress(ImportError):  # Hydra reports a missing package.
            directory = resources.files(entry.removeprefix("pkg://").replace("/", "."))
        if not isinstance(directory, Path):
            return entry
    elif not (directory := Path(entry.removeprefix("file://"))).is_dir():
        raise UserError(f"hydra.searchpath has {entry}, which is not a directory")
    return f"{SCHEME}://{directory}".replace("${", "\\${")


def _merge_primary_configs(builtin: dict[str, Any], user_config: dict[str, Any]) -> dict[str, Any]:
    """Return `user_config` with the defaults list and the `hydra` node of `builtin` merged into it."""
    user_defaults = user_config.get("defaults", [])
    extra_entries, group_overrides = [], dict[str, Any]()
    for entry in [*builtin["defaults"], *user_defaults]:
        group, option = next(iter(entry.items())) if isinstance(entry, dict) else (entry, None)
        name = group.removeprefix("override ").lstrip("/")
        if name.startswith("hydra/") or (name in GROUPS and entry in user_defaults):
            group_overrides |= {f"override {name}": option} if option else {}
        elif name not in (*GROUPS, "_self_", "config"):
            extra_entries.append(entry)
    entries = [entry for entry in builtin["defaults"] if not str(entry).startswith("{'override ")]
    self_index = entries.index("_self_")
    entries[self_index:self_index] = extra_entries
    entries += [{key: option} for key, option in group_overrides.items()]
    hydra_node = OmegaConf.to_container(OmegaConf.merge(builtin["hydra"], user_config.get("hydra", {})))
    return copy.deepcopy(user_config) | {"defaults": entries, "hydra": hydra_node}
