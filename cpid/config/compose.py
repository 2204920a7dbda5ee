"""Composes a job's settings from layers, which `layers.py` merges. In increasing order of precedence:

1. the env's family, its `when` cases, and the architecture of the run that `init` names;
2. the gain set, unless an override chose it;
3. what Hydra composes from the group files, the primary config and the experiment, or else the repeated saved run;
4. the group files that overrides chose;
5. the values of the overrides, including those of a line of the experiment's `runs`.

A setting that no layer assigns takes the default of its pydantic field.
"""

import itertools
import math
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import InterpolationKeyError

from cpid.config import saved_run, validation
from cpid.config.layers import (
    INHERITED_SOURCES,
    SECTIONS,
    Assignment,
    Layer,
    LayerSource,
    build_config,
    create_config_layer,
    create_override_layer,
    merge_layers,
)
from cpid.config.overrides import MAX_JOBS, Choices, parse_overrides
from cpid.config.session import BUILTIN_PRIMARY, GROUPS, SCRATCH_KEY, Session, is_builtin_option, to_dict
from cpid.control.settings import GAINS, MultiplierSettings
from cpid.core.components import TARGET_KEY
from cpid.core.errors import UserError, suggest_name
from cpid.core.keys import map_strings
from cpid.core.secrets import defer_secrets, mask_credentials
from cpid.core.settings import INPUT_DIGESTS, Settings
from cpid.envs import catalog
from cpid.runs.run_directory import read_policy_state
from cpid.safe_rl.registry import ALGORITHMS
from cpid.safe_rl.settings import DeepRlSettings

type Values = dict[str, Any]

_GAIN_SELECTORS = {"gains", "multiplier", f"multiplier.{TARGET_KEY}"}
"""Overriding one of these discards the gains in the lines of an experiment's `runs`."""


class Composer:
    """Expands overrides into jobs, and composes each job's settings, inside an active `Session`."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._family_layers: dict[tuple[str, ...], Layer] = {}

    def compose_first_job(self, choices: Choices) -> DictConfig:
        """Return Hydra's composed config, with its `hydra` node, for the groups of the first job."""
        if len(choices.get("experiment", [])) > 1:
            raise UserError("run one experiment at a time")
        return self._compose_with_hydra_node({key: values[0] for key, values in choices.items()})

    def _compose_with_hydra_node(self, overrides: Mapping[str, Any]) -> DictConfig:
        return self.session.compose(self._select_groups(overrides), hydra_overrides=self.session.hydra_overrides)

    def expand_jobs(self, choices: Choices, is_sweep: bool = True) -> list[Values]:
        """Return the overrides of each job. As in Hydra, `hydra.sweeper.params` applies only if `is_sweep`."""
        composed = self.compose_first_job(choices)
        sweeper_params = composed.hydra.sweeper.get("params") if is_sweep else None
        sweeper_overrides = [f"{key}={values}" for key, values in (sweeper_params or {}).items()]
        if not all(isinstance(line, str) for line in composed.get("runs") or ()):
            raise UserError("runs must be a list of lines such as: kp=0,0.1 seed=0,1")
        grids = [
            parse_overrides([*sweeper_overrides, *shlex.split(line)], self.session.list_options) | choices
            for line in to_dict(composed).get("runs") or [""]
        ]
        if sum(math.prod(map(len, grid.values())) for grid in grids) > MAX_JOBS:
            raise UserError(f"a sweep may have at most {MAX_JOBS:,} jobs")
        jobs = [dict(zip(grid, values, strict=True)) for grid in grids for values in itertools.product(*grid.values())]
        for job in jobs:
            if any(job[key] for key in choices.keys() & _GAIN_SELECTORS):
                for gain in set(GAINS) - choices.keys():
                    job.pop(gain, None)
        return jobs

    def compose_settings(self, overrides: Mapping[str, Any]) -> Settings:
        """Return the validated settings of the job with these `overrides`, which are values by dotted key."""
        if any(key.partition(".")[0] == INPUT_DIGESTS for key in overrides):
            raise UserError(f"{INPUT_DIGESTS} is computed from the run's inputs and cannot be set")
        groups = self._select_groups(overrides)
        override_layers = self._create_override_layers(overrides, groups)
        if self.session.saved_config:
            return self._repeat_saved_run(overrides, groups, override_layers)
        gain_set, config = self._compose_files(groups)
        gain_layer = [] if "gains" in overrides else _create_gain_layer(gain_set, LayerSource.GAIN_SET)
        return self._resolve_layers(
            [gain_layer, create_config_layer(config, LayerSource.FILE), *override_layers], overrides
        )

    def _select_groups(self, overrides: Mapping[str, Any]) -> dict[str, str]:
        """Return the option of each config group that `overrides` chooses by name."""
        return {
            key: self._validate_option(key, str(value))
            for key, value in overrides.items()
            if key in GROUPS and not isinstance(value, dict) and value not in (None, "none")
        }

    def _validate_option(self, group: str, name: str) -> str:
        options = self.session.list_options(group)
        if group == "env" and name not in options:
            try:
                return validation.normalize_env_name(name) if name != validation.FUNCTION_ENV_NAME else "Gym"
            except UserError:
                if not suggest_name(name, set(options) - {*catalog.NAMES, *validation.TABULAR_ENVS}):
                    raise
        if name not in options:
            hint = suggest_name(name, options, f"{group}=") or f"; choose from {', '.join(options)}"
            raise UserError(
                f"unknown {group} {name}{hint if options else f'; give a class as {group}.{TARGET_KEY}=...'}"
            )
        return name

    def _compose_files(self, groups: Mapping[str, str]) -> tuple[Values | None, Values]:
        """Return the gain set and the other values that Hydra composes. A file may choose a group by value."""
        config = self.session.compose_values(groups)
        if "experiment" in config:
            raise UserError(f"experiment {groups.get('experiment', '')} must have the header # @package _global_")
        if chosen := self._find_groups_chosen_by_value(config, groups):
            files = self.session.compose_values(chosen, BUILTIN_PRIMARY)
            config = self.session.compose_values({**chosen, **groups})
            config = config | {group: files.get(group) for group in chosen if isinstance(config.get(group), str)}
        other_values = {key: value for key, value in config.items() if key not in ("gains", "runs", INPUT_DIGESTS)}
        # A string here names a group that an override has chosen again.
        return config.get("gains"), {
            key: value for key, value in other_values.items() if not (key in groups and isinstance(value, str))
        }

    def _find_groups_chosen_by_value(self, config: Values, groups: Mapping[str, str]) -> dict[str, str]:
        """Find choices such as `gains: pid` or `algo: {name: ppo}`, for which Hydra has not loaded the group file."""
        if not (self.session.user_config or "experiment" in groups):
            return {}
        chosen = {}
        for group in ("gains", *SECTIONS):
            if group in groups or not (value := config.get(group)):
                continue
            if isinstance(value, str):
                chosen[group] = self._validate_option(group, value)
            elif group in ("algo", "env") and isinstance(value, dict):
                option = self.session.compose(groups).hydra.runtime.choices[group]
                loaded = self.session.compose_values({group: option}, BUILTIN_PRIMARY).get(group) or {}
                if value.get("name") not in (option, loaded.get("name")):
                    chosen[group] = self._validate_option(group, str(value.get("name")))
        return chosen

    def _create_override_layers(self, overrides: Mapping[str, Any], groups: Mapping[str, str]) -> list[Layer]:
        """In Hydra an experiment would override the chosen group files, so they are applied again on top."""
        file_groups = {group: option for group, option in groups.items() if group != "experiment"}
        files = self.session.compose_values(file_groups, BUILTIN_PRIMARY) if file_groups else {}
        chosen = {key: value for key, value in files.items() if key in file_groups or key not in GROUPS}
        values = {key: value for key, value in overrides.items() if key not in groups}
        gain_set = values.pop("gains") if isinstance(values.get("gains"), dict) else None
        if "gains" in groups:
            gain_set = chosen.pop("gains", None) or {}
        return [
            _create_gain_layer(gain_set, LayerSource.OVERRIDE),
            create_config_layer(chosen, LayerSource.FILE),
            create_override_layer(values),
        ]

    def _repeat_saved_run(
        self, overrides: Mapping[str, Any], groups: Mapping[str, str], override_layers: list[Layer]
    ) -> Settings:
        """Under a new algo, env, gain set, component or engine, keep only the saved run's non-default settings."""
        if "experiment" in groups:
            raise UserError("an experiment does not apply to a saved run; drop one of the two")
        saved_config = self._saved_config
        layers = [create_config_layer(escape_interpolations(saved_config), LayerSource.SAVED_RUN), *override_layers]
        config = build_config(merge_layers(layers))
        if saved_run.get_selection(config) == saved_run.get_selection(saved_config):
            return self._resolve_layers(layers, overrides)
        model, _ = validation.get_model_classes(config)
        algo = groups.get("algo", config["algo"]["name"])

        def resolve_with(changes: Values) -> Settings:
            gain_layer, *saved_layers = self._create_saved_layers(changes, algo)
            gain_layer = [] if "gains" in overrides else gain_layer
            return self._resolve_layers([gain_layer, *saved_layers, *override_layers], overrides)

        return saved_run.apply_valid_changes(self._saved_changes, saved_config, model, resolve_with)

    @cached_property
    def _saved_config(self) -> Values:
        """A setting added after the run was saved has its field's default, with which the run was trained."""
        stored = self.session.saved_config or {}
        algo = validation.parse_stored_config(stored).to_config()["algo"] | stored["algo"]
        return {key: value for key, value in stored.items() if key not in ("kind", INPUT_DIGESTS)} | {"algo": algo}

    @cached_property
    def _saved_changes(self) -> Values:
        algo = self._saved_config["algo"]["name"]
        return saved_run.find_changes(
            self._saved_config, lambda changes: self._resolve_layers(self._create_saved_layers(changes, algo), {})
        )

    def _create_saved_layers(self, changes: Values, algo: str) -> list[Layer]:
        """Return the layers of the gain set, of the saved run's algo name and env, and of its `changes`."""
        group, option = ("gains", changes["gains"]) if "gains" in changes else ("algo", algo)
        gain_set = None
        if option in self.session.list_options(group):
            gain_set = self.session.compose_values({group: option}, BUILTIN_PRIMARY).get("gains")
        selection = {"algo": {"name": self._saved_config["algo"]["name"]}, "env": self._saved_config["env"]}
        return [
            _create_gain_layer(gain_set, LayerSource.GAIN_SET),
            create_config_layer(escape_interpolations(selection), LayerSource.SAVED_RUN),
            create_config_layer(escape_interpolations(changes), LayerSource.SAVED_RUN),
        ]

    def _resolve_layers(self, layers: list[Layer], overrides: Mapping[str, Any]) -> Settings:
        """Merge `layers`, resolve their interpolations, add the family's layers below them, and validate."""
        merged = merge_layers(layers)
        if any(_has_interpolation(assignment.value) for assignment in merged):
            merged = self._resolve_interpolations(merged, overrides)
        return self._validate_layer(merged)

    def _validate_layer(self, merged: Layer) -> Settings:
        config = build_config(merged)
        model, env_model = validation.get_model_classes(config)
        if issubclass(model, DeepRlSettings):
            merged = merge_layers([self._get_family_layer(config), _create_init_layer(config), merged])
        config = build_config(
            assignment
            for assignment in merged
            if assignment.source not in INHERITED_SOURCES
            or validation.is_setting_applicable(assignment.key, model, env_model)
        )
        config["env"].pop("family", None)
        # Outside the constrained algos `gains` names a built-in rule, so a custom gain set contributes only its gains.
        takes_rule = "gains" in model.model_fields and not issubclass(model, MultiplierSettings)
        gain_set_name = config.get("gains")
        if gain_set_name == _UNNAMED or (takes_rule and not is_builtin_option("gains", str(gain_set_name))):
            config.pop("gains", None)
        return validation.validate_config(config)

    def _get_family_layer(self, config: Values) -> Layer:
        env = validation.normalize_env_name(str(config["env"]["name"]))
        name = str(config["env"].get("family") or get_default_family(env))
        engine = config.get("engine") or ("official" if env in catalog.OFFICIAL_ONLY else "fast")
        algo = config["algo"]["name"]
        cases = f"robot={_get_robot(env)}", f"algo={ALGORITHMS[algo].family}", f"algo={algo}", f"engine={engine}"
        if (name, *cases) not in self._family_layers:
            family = self.session.load_family(name)
            case_configs = family.pop("when", {})
            configs = [family, *(case_configs.get(case, {}) for case in cases)]
            layers = [
                create_config_layer(section, LayerSource.FAMILY)
                for values in configs
                for section in _split_family_config(values, algo)
            ]
            self._family_layers[name, *cases] = merge_layers(layers)
        return self._family_layers[name, *cases]

    def _resolve_interpolations(self, merged: Layer, overrides: Mapping[str, Any]) -> Layer:
        merged = [replace(entry, value=map_strings(defer_secrets, entry.value, entry.key)) for entry in merged]
        values, config = [assignment.value for assignment in merged], build_config(merged)
        try:
            values = self.resolve_interpolations(values, config, overrides)
        except InterpolationKeyError:
            # The interpolation may refer to a setting that has only its default.
            constants = [assignment for assignment in merged if not _has_interpolation(assignment.value)]
            defaults = escape_interpolations(self._validate_layer(constants).to_config())
            sections = {key: defaults[key] | config[key] for key in ("algo", "env")}
            values = self.resolve_interpolations(values, defaults | config | sections, overrides)
        return [replace(assignment, value=value) for assignment, value in zip(merged, values, strict=True)]

    def resolve_interpolations(
        self, node: Any, config: Mapping[str, Any], overrides: Mapping[str, Any], job_index: int = 0
    ) -> Any:
        """Return `node` with each `${...}` resolved against a job's `config` and Hydra's settings."""
        if not _has_interpolation(node):
            return node
        root = OmegaConf.create({**mask_credentials(dict(config), escape=True), SCRATCH_KEY: [node]})
        root.hydra = self._compose_with_hydra_node(overrides).hydra
        with open_dict(root.hydra.job):
            root.hydra.job.num = job_index
            pairs = sorted(f"{key}={value}" for key, value in mask_credentials(dict(overrides)).items())
            root.hydra.job.override_dirname = escape_interpolations(",".join(pairs))
        root.hydra.runtime.cwd = escape_interpolations(str(Path.cwd()))
        HydraConfig.instance().set_config(root)
        return OmegaConf.to_container(root[SCRATCH_KEY], resolve=True)[0]  # type: ignore[index]


_UNNAMED = ""
"""The name of a gain set whose file assigns the gains at the top level, under `# @package _global_`."""


def _create_gain_layer(gain_set: Any, name_source: LayerSource) -> Layer:
    """Return the layer of a file in `gains/`. With `name_source=OVERRIDE`, an algo that has no gains rejects it."""
    if not isinstance(gain_set, dict):
        return []
    values = {key: value for key, value in gain_set.items() if key != "name"}
    name = gain_set.get("name", "own") if gain_set else _UNNAMED
    return [Assignment("gains", name, name_source), *create_config_layer(values, LayerSource.GAIN_SET)]


def _split_family_config(values: Values, algo: str) -> tuple[Values, Values]:
    """Return the `algo` defaults for the family of `algo`, such as `on_policy`, and then those for every algo."""
    algo_families = {spec.family for spec in ALGORITHMS.values()}
    shared = {key: value for key, value in values.items() if key not in algo_families}
    return {"algo": values.get(ALGORITHMS[algo].family, {})}, shared


def _create_init_layer(config: Values) -> Layer:
    if not config.get("init"):
        return []
    source_config, _ = read_policy_state(Path(str(config["init"])).expanduser())
    values = {"algo": validation.get_architecture_settings(source_config), "network": source_config.get("network")}
    return create_config_layer(values, LayerSource.FAMILY)


def get_default_family(env: str) -> str:
    """Return the family of the env named `env`, for a config that gives no `env.family`."""
    if env in validation.CUSTOM_ENVS:
        return "own"
    if env.removesuffix("-v0") in catalog.VELOCITY:
        return "velocity"
    return "legged" if _get_robot(env) in ("Ant", "Doggo") else "wheeled"


def _get_robot(env: str) -> str | None:
    match = re.match(r"Safety(\w+?)(?:Goal|Button|Push|Circle|Fading|Run|Velocity)", env)
    return match[1] if match else None


def _has_interpolation(node: Any) -> bool:
    return "${" in repr(node)


def escape_interpolations(node: Any) -> Any:
    """Return a copy of `node` whose strings OmegaConf takes literally."""
    return map_strings(lambda _, text: text.replace("${", "\\${"), node)
