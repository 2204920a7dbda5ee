"""Finds the directories of runs and of evaluated controllers, and reads the settings and results of each."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd

from cpid.core.components import OBJECT_KEY, TARGET_KEY
from cpid.core.errors import UserError
from cpid.core.files import convert_parse_errors
from cpid.core.status import RunStatus
from cpid.envs import catalog, task_overrides
from cpid.plots.constrained_statistic import ConstrainedStatistic
from cpid.plots.labels import COMPONENT_KEYS, LSTM_NAME, LSTM_SIZE
from cpid.runs.formats import read_versioned_json
from cpid.runs.run_directory import CONFIG_FILE, CONTROLLER_FILE, METRICS_FILE, SUMMARY_FILE, SWEEP_FILE, RunDirectory
from cpid.safe_rl.config import ConstrainedConfig
from cpid.safe_rl.registry import ALGORITHMS

GAIN_KEYS = ("kp", "ki", "kd")
VI_GAINS = {"kp": 1, "ki": 0, "kd": 0}
"""The gains at which PID-VI is VI."""

# Runs that differ only in these are replicates of one configuration.
_REPLICATE_KEYS = {"seed", "threads", "device", "snapshot_every", "env.python", "env.subprocesses"}
_REPLICATE_KEYS |= {"algo.eval_episodes", "algo.log_error", "algo.log_every", "env.info_keys"}
_METHOD_SECTIONS = {"algo", "label", "gains", "num_envs", *GAIN_KEYS, *COMPONENT_KEYS}
_PROBLEM_KEYS_IN_ALGO = {"algo.limit_changes", "algo.policy", "algo.instances"}
_PATH_KEYS = ("env.path", "algo.policy", "init")
_GAIN_RULES = ("fixed", "adaptive", "reversible", "auto")
INITIAL_LAMBDA = "algo.initial_lambda"
_DIGEST_PREFIX = "digest."
_MIN_DIGEST_LENGTH = 7


def is_problem_key(key: str) -> bool:
    """Return whether the setting `key` defines the problem or the budget, as opposed to the method.

    Any top-level setting that is not listed as part of the method does, so a new one splits rankings by default.
    """
    key = key.removeprefix(_DIGEST_PREFIX)
    return key in _PROBLEM_KEYS_IN_ALGO or key.partition(".")[0] not in _METHOD_SECTIONS


class Run:
    """A run directory's summary, metrics and config, which is keyed by dotted name and omits null settings."""

    is_controller = False

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.summary, config = self._read_summary_and_config()
        self.kind, self.status = config.pop("kind"), self.summary.get("status", RunStatus.WAITING)
        self.is_constrained = self.kind in ("deep", "constrained")
        if self.summary.get("cost") is None:
            self.summary.pop("cost_excess", None)  # It is 0 if the env reported no cost.
        self.input_digests: dict[str, str] = config.pop("input_digests", None) or {}
        flat_config = _flatten_config(config)
        self.config = {key: value for key, value in flat_config.items() if value is not None}
        # `cost_measure=mean` implies a null `risk_level`, so labels omit it.
        self.null_keys = flat_config.keys() - self.config.keys() - {"risk_level"}
        self.task_overrides = {
            key: value for key, value in config["env"].items() if key in task_overrides.OVERRIDE_KEYS
        }
        if self.config["env"] not in catalog.NAMES:
            self.task_overrides = {}
        self.config["env"] = task_overrides.format_task_label(self.config["env"], self.task_overrides)
        for key in ("algo.head_start", "multiplier.initial_lambda"):
            if isinstance(self.config.get(key), int | float):
                self.config[INITIAL_LAMBDA] = self.config.get(INITIAL_LAMBDA, 0) + self.config.pop(key)
        if LSTM_SIZE in self.config:
            self.config.setdefault("network", LSTM_NAME)
        if self.is_constrained:
            self.config.setdefault("algo.limit_changes", "[]")  # An algo without this setting has a constant limit.
            self.config.setdefault("cost_measure", "mean")
        if not self.config.get("algo.calibrate"):
            self.config.pop("algo.calibration_margin", None)  # It has no effect, so it must not separate seeds.
        self.statistic = ConstrainedStatistic(self.config.get("cost_measure", "mean"), self.config.get("risk_level"))
        cost_names = limits if isinstance(limits := config.get("cost_limit"), dict) else {}
        self.cost_suffixes = [f"_{name}" for name in cost_names] or [""] * self.is_constrained
        """The suffix of each constraint's metrics columns and summary keys."""
        for suffix in self.cost_suffixes if self.kind == "deep" and not self.is_controller else ():
            # A run that is not calibrated delivers its last iterate.
            self.summary.setdefault(f"last_iterate_cost{suffix}", self.summary.get(f"cost{suffix}"))
        self.seed_selects_mdp = self.config.get("env.seed") == self.config["seed"]

    def _read_summary_and_config(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self.directory.read_summary(), self.directory.read_config()

    def has_setting(self, key: str) -> bool:
        """Return whether the setting `key` applies, so that its absence from `config` means null."""
        return True

    @property
    def family(self) -> str | None:
        """The family of a deep algorithm, such as "on_policy". Each has its own defaults."""
        spec = ALGORITHMS.get(self.config.get("algo", ""))
        return spec.family if spec and self.kind == "deep" else None

    @property
    def depends_on_limit(self) -> bool:
        """Whether `cost_limit` affects training. A custom update rule may read it under any algo."""
        if self.family and "update" not in self.config:
            return issubclass(ALGORITHMS[self.config["algo"]].config_class, ConstrainedConfig)
        return self.is_constrained and not self.is_controller

    @property
    def env_name(self) -> str:
        """The Gymnasium id, function name or MDP file of a custom env, or else the env's name with its overrides."""
        keys = ("env.id", "env.function", "env.path", "env")
        return next(self.config[key] for key in keys if key in self.config)

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """The rows of `metrics.csv`."""
        return self.directory.read_metrics()

    def get_thresholds(self, metric: str) -> pd.Series | None:
        """Return the threshold of `metric` in each row of `metrics`, or None if the run does not constrain it."""
        for suffix in self.cost_suffixes:
            if metric == self.statistic.key + suffix and len(self.metrics):
                return pd.Series(self.statistic.get_threshold(self.metrics, suffix), self.metrics.index)
        return None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The part of `config` that all seeds of a configuration share."""
        ignored_keys = _REPLICATE_KEYS | ({"env.seed"} if self.seed_selects_mdp else set())
        # A named set of gains is redundant with kp, ki and kd.
        ignored_keys |= set() if self.config.get("gains") in _GAIN_RULES else {"gains"}
        return {key: value for key, value in self.config.items() if key not in ignored_keys}

    @cached_property
    def problem_id(self) -> frozenset[tuple[str, Any]]:
        """Equal for runs with the same problem and budget. Only those may be ranked against each other."""
        return frozenset([("kind", self.kind), *(item for item in self.settings.items() if is_problem_key(item[0]))])


class ControllerRun(Run):
    """A callable that `cpid.evaluate` has scored: a finished deep run without metrics, training settings or an algo."""

    is_controller = True

    def _read_summary_and_config(self) -> tuple[dict[str, Any], dict[str, Any]]:
        content = read_versioned_json(path := self.directory.path / CONTROLLER_FILE)
        with convert_parse_errors(path, "Evaluate the controller again."):
            config = {key: content[key] for key in ("cost_limit", "cost_measure", "risk_level")}
            config |= {"label": content["label"] or path.parent.resolve().name, "seed": content["seed"] or 0}
            if isinstance(config["cost_limit"], dict):  # Named limits are compared as text, and a run's are floats.
                config["cost_limit"] = {name: float(limit) for name, limit in config["cost_limit"].items()}
            config |= {"kind": "deep", "env": {"name": content["env"]["name"], **content["env"]}}
            self._stored_keys = _flatten_config(config).keys() - {"algo"} | {"algo.limit_changes"}
            return content["summary"] | {"status": RunStatus.FINISHED.value}, config

    def has_setting(self, key: str) -> bool:
        return key in self._stored_keys or key.startswith("env.kwargs.")

    @cached_property
    def metrics(self) -> pd.DataFrame:
        return pd.DataFrame()

    def competes_with(self, run: Run) -> bool:
        """Return whether `run` was tested on the same env under the same limit. A controller has no budget."""
        keys = filter(self.has_setting, filter(is_problem_key, self.settings.keys() | run.settings.keys()))
        return run.kind == self.kind and all(self.settings.get(key) == run.settings.get(key) for key in keys)


def find_runs(roots: Sequence[Path], with_controllers: bool = False) -> list[Run]:
    """Return the runs under the directories `roots`. Raises `UserError` if there are none."""
    paths = {
        (path.resolve(), run_class): path
        for root in roots
        for path, run_class in _find_run_directories(root)
        if with_controllers or not run_class.is_controller
    }
    if not paths:
        raise UserError(f"there are no runs in {', '.join(map(str, roots))}; cpid-run writes them under outputs/")
    runs = [run_class(RunDirectory(path)) for (_, run_class), path in paths.items()]
    # Under `env.seed=0 seed=0,1`, the two are equal in the first run only by coincidence.
    fixed_env_seeds = {run.config.get("env.seed") for run in runs if not run.seed_selects_mdp}
    for run in runs:
        run.seed_selects_mdp &= run.config.get("env.seed") not in fixed_env_seeds
    _add_conflicting_digests(runs)
    _shorten_qualified_names(runs)
    return runs


def _find_run_directories(root: Path) -> Iterator[tuple[Path, type[Run]]]:
    if not root.is_dir():
        raise UserError(f"{root} is not a directory")
    for parent, children, files in os.walk(root, followlinks=True):
        children[:] = sorted(name for name in children if not name.startswith("."))
        # Other tools also write a config.yaml.
        if CONFIG_FILE in files and (
            SUMMARY_FILE in files or METRICS_FILE in files or (Path(parent).parent / SWEEP_FILE).exists()
        ):
            yield Path(parent), Run
        if CONTROLLER_FILE in files:
            yield Path(parent), ControllerRun


def _flatten_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Key each setting by its dotted name. A section's own key holds its name, or the name of its class."""
    flat = {key: value for key, value in config.items() if key not in ("algo", "env", "logger", *COMPONENT_KEYS)}
    for section in ("algo", "env", *COMPONENT_KEYS):
        entries = dict(config.get(section) or {})
        if section == "env":
            entries |= {f"kwargs.{key}": value for key, value in entries.pop("kwargs", {}).items()}
        name_keys = (TARGET_KEY, OBJECT_KEY) if section in COMPONENT_KEYS else ("name",)
        flat |= {section if key in name_keys else f"{section}.{key}": value for key, value in entries.items()}
    return {
        key: json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else value
        for key, value in ({"algo": None, "env": None} | flat).items()
    }


def _add_conflicting_digests(runs: Sequence[Run]) -> None:
    """Add a setting `digest.KEY` to the runs in which one value of KEY, such as a path, names different contents."""
    runs_by_input = defaultdict[tuple[str, Any], list[Run]](list)
    for run in runs:
        for key in run.input_digests:
            runs_by_input[key, run.config.get(key, run.env_name)].append(run)
    for (key, _), input_runs in runs_by_input.items():
        if len(digests := {run.input_digests[key] for run in input_runs}) > 1:
            length = next(n for n in count(_MIN_DIGEST_LENGTH) if len({one[:n] for one in digests}) == len(digests))
            for run in input_runs:
                run.config[_DIGEST_PREFIX + key] = run.input_digests[key][:length]


def _shorten_qualified_names(runs: Sequence[Run]) -> None:
    """Reduce each path, and each class's dotted name, to the shortest suffix that is unique among `runs`."""
    for key in (*_PATH_KEYS, *COMPONENT_KEYS):
        separators = "/\\" if key in _PATH_KEYS else ".:"
        segments = {
            name: re.split(f"(?<=[{re.escape(separators)}])", name)
            for name in {run.config.get(key) for run in runs}
            if isinstance(name, str) and not name.startswith("[") and ("(" not in name or key in _PATH_KEYS)
        }
        depth = next(n for n in count(1) if len({tuple(one[-n:]) for one in segments.values()}) == len(segments))
        for run in runs:
            if run.config.get(key) in segments:
                run.config[key] = "".join(segments[run.config[key]][-depth:])
