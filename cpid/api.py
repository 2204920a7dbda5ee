"""The Python API. The training commands share `open_job` and `execute_job` with `train`."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd

from cpid.config import resume, validation
from cpid.config.conditions import apply_condition, compose_env_settings, parse_conditions
from cpid.config.input_digests import (
    compare_input_digests,
    compute_file_digests,
    compute_function_digests,
    verify_input_digests,
)
from cpid.config.python_arguments import compose_settings, describe_functions, split_overrides, to_config_value
from cpid.core.components import get_callable_name
from cpid.core.errors import UserError
from cpid.core.files import lock_directory
from cpid.core.keys import find_differences
from cpid.core.resources import get_core_count
from cpid.core.run_writer import SOLUTION_FILE
from cpid.core.secrets import collect_credentials, export_variables
from cpid.core.settings import Settings
from cpid.runs import evaluation_files
from cpid.runs.job import InterruptHandler, Job
from cpid.runs.protocols import Row
from cpid.runs.run_directory import CURVES_FILE, RunDirectory, read_policy_state
from cpid.runs.run_writers import DirectoryRunWriter, InMemoryRunWriter
from cpid.safe_rl.config import ActionMode
from cpid.safe_rl.settings import DeepRlSettings
lazy from cpid.plots.evaluation import EvaluationRecord, save_cost_histogram
lazy from cpid.plots.run_summary import write_run_summary
lazy from cpid.plots.tables import write_csv
lazy from cpid.safe_rl.dataset import open_dataset
lazy from cpid.safe_rl.inference import LoadedPolicy, SavedPolicy
lazy from cpid.safe_rl.scoring import ScoringOptions, StoredPolicyScorer, score_controller

MAX_EPISODES = 10**7

type Function = Callable[..., Any]
type Callback = Callable[[Row], Any]


@dataclass(frozen=True, repr=False)
class Result:
    """The outputs of `train`: the contents of `metrics.csv` and `summary.json`, the policy and the run directory."""

    metrics: "pd.DataFrame"  # noqa: UP037  # Unquoted, it would make `dataclass` import pandas.
    summary: dict[str, Any]
    policy: Any
    """The policy that `summary` describes, as from `load_policy`. On a finite MDP, the table of `solution.csv`."""
    folder: Path | None

    def __repr__(self) -> str:
        return f"Result({self.summary['status']}: {self.summary['message']})"


@dataclass(frozen=True, repr=False)
class EvaluationResult:
    """The outputs of `evaluate`."""

    summary: dict[str, Any]
    """The evaluation's entries of a run's `summary.json`."""
    episodes: "pd.DataFrame"  # noqa: UP037
    """A row for each episode: `return`, `cost` or each `cost_NAME`, `length`, and each `info_KEY`."""

    def __repr__(self) -> str:
        return f"EvaluationResult({self.summary['message']})"

    def save_histogram(self, path: str | os.PathLike[str]) -> None:
        """Draw the histogram of the episode costs with the limit, in the format of the suffix of `path`."""
        save_cost_histogram(EvaluationRecord("", "", {}, self.summary, self.episodes), Path(path).expanduser())


def train(
    env: str | Function,
    algo: str = "pid_lagrangian",
    *,
    overrides: Iterable[str] = (),
    multiplier: Function | str | None = None,
    update: Function | str | None = None,
    network: Function | str | None = None,
    callback: Callback | None = None,
    folder: str | os.PathLike[str] | None = None,
    config_dir: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Result:
    """Run `algo` on `env`, and return the `Result`.

    Args:
        env: An env's name, or a factory that returns a Gymnasium env or vector env.
        algo: The algorithm's name.
        overrides: `KEY=VALUE` strings, as on the command line.
        multiplier: A factory `multiplier(cost_limit)` for a custom multiplier rule, or the name of a config file.
        update: The same for an update rule, called as `update()`.
        network: The same for a network, called as `network(inputs, outputs)`.
        callback: Called with each row of the metrics as a dict. Returning False stops the run.
        folder: The run directory. Without it nothing is written. If it holds a run with the same settings, input
            files and objects, that run is resumed; any other run raises `ValueError`.
        config_dir: A directory of custom config files.
        settings: Top-level settings, such as `kp=0.1`.
    """
    if env is None:
        raise UserError("env must be a task's name, or a function that makes the env")
    arguments = {"env": env, "multiplier": multiplier, "update": update, "network": network}
    arguments["logger"] = settings.pop("logger", None)
    functions = {role: value for role, value in arguments.items() if not isinstance(value, str | Mapping | None)}
    for role, function in functions.items():
        # A module instance is callable too, but is not a factory.
        if not callable(function) or (hasattr(function, "state_dict") and not isinstance(function, type)):
            raise UserError(
                f"{role} must be a function that makes one, as in {role}=lambda ...: {get_callable_name(function)}(...)"
            )
    values = {role: value for role, value in arguments.items() if value is not None and role not in functions}
    if algo != "pid_lagrangian":  # The default must not override an experiment's choice.
        values["algo"] = algo
    values |= describe_functions(functions) | settings
    run_settings = compose_settings(values, overrides, config_dir).attach_functions(functions)
    if not folder:
        return _train_in_memory(run_settings, callback)
    with export_variables(collect_credentials([run_settings.logger])):
        return _train_in_directory(RunDirectory(Path(folder).expanduser()), run_settings, functions, callback)


def _train_in_memory(settings: Settings, callback: Callback | None) -> Result:
    if settings.logger or (isinstance(settings, DeepRlSettings) and settings.snapshot_every):
        key = "logger" if settings.logger else "snapshot_every"
        raise UserError(f"{key} requires an output directory; add folder=PATH")
    validation.check_inputs(settings)
    job = Job(settings, writer := InMemoryRunWriter(), get_core_count(), callback=callback)
    job.run()
    return _create_result(settings, writer, job.policy_state, None)


def _train_in_directory(
    run_directory: RunDirectory, settings: Settings, functions: Mapping[str, Function], callback: Callback | None
) -> Result:
    digests = compute_function_digests(functions)
    validation.check_inputs(settings, is_new=not run_directory.exists)
    digests |= compute_file_digests(settings)
    changes = {}
    if run_directory.exists:
        stored_settings = validation.parse_stored_config(run_directory.read_config())
        config = settings.model_copy(update={"input_digests": stored_settings.input_digests}).to_config()
        for key, value, stored_value in find_differences(config, stored_settings.to_config()):
            if (name := key.partition(".")[0]) not in (*resume.RUNTIME_KEYS, stored_settings.get_budget().length_key):
                raise UserError(
                    f"{run_directory.path} holds a run with {key}={stored_value}, not {value}; pass another folder="
                )
            changes[name] = config[name]
        compare_input_digests(run_directory, stored_settings, digests)
    else:
        validation.check_device(settings)
        settings.input_digests = digests
        run_directory.create(settings.to_config())
    with open_job(run_directory, changes, functions, callback=callback) as job:
        if job:
            job.run()
    policy_state = read_policy_state(run_directory.path)[1] if isinstance(settings, DeepRlSettings) else None
    return _create_result(settings, run_directory, policy_state, run_directory.path)


def _create_result(
    settings: Settings, outputs: InMemoryRunWriter | RunDirectory, policy_state: Any, path: Path | None
) -> Result:
    policy: Any = None
    if isinstance(settings, DeepRlSettings):
        policy = SavedPolicy(settings.resolve_secrets(), policy_state, trust_code=True).to_function(None, settings.seed)
    else:
        with suppress(KeyError, FileNotFoundError):  # A study of many gains writes no solution.
            policy = outputs.read_metrics(SOLUTION_FILE)
    return Result(outputs.read_metrics(), outputs.read_summary(), policy, path)


@contextmanager
def open_job(
    run_directory: RunDirectory,
    changes: Mapping[str, Any],
    functions: Mapping[str, Function] | None = None,
    *,
    thread_count: int | None = None,
    callback: Callback | None = None,
    quiet: bool = True,
    interrupt_handler: InterruptHandler | None = None,
) -> Iterator[Job | None]:
    """Lock `run_directory`, and yield the job that continues it with `changes`, or None if the run is complete.

    `functions` are the objects passed to `train`, and the keyword arguments are those of `Job`.
    """
    with lock_directory(run_directory.path):
        settings = resume.apply_resume_overrides(run_directory, changes).attach_functions(functions or {})
        stored_settings = validation.parse_stored_config(run_directory.read_config())
        if run_directory.read_status().is_complete and settings.get_budget() == stored_settings.get_budget():
            if settings.to_config() != stored_settings.to_config():
                run_directory.write_config(settings.to_config())
            run_directory.write_request({})
            yield None
            return
        writer, thread_count = DirectoryRunWriter(run_directory, settings), thread_count or get_core_count()
        try:
            yield Job(settings, writer, thread_count, quiet, callback, interrupt_handler or InterruptHandler())
        finally:
            with suppress(OSError):
                write_run_summary(run_directory, run_directory.path / CURVES_FILE)


def execute_job(
    run_directory: RunDirectory, thread_count: int, interrupt_handler: InterruptHandler | None = None
) -> None:
    """Run or resume a job of a sweep, whose input files may have changed since it was created. Raise if it fails."""
    with open_job(run_directory, {}, thread_count=thread_count, interrupt_handler=interrupt_handler) as job:
        if job:
            verify_input_digests(run_directory, job.settings)
            job.run()


def load_policy(
    folder: str | os.PathLike[str], *, sample: bool | None = None, seed: int | None = None, trust_code: bool = False
) -> LoadedPolicy:
    """Return a saved policy as a callable from an observation, or a batch of array observations, to an action.

    Args:
        folder: A run directory, or the path of a snapshot.
        sample: True samples actions as in training, and False returns the mean action. By default the policy acts in
            its saved `action_mode`, which the run's verdict is about.
        seed: Seeds the sampling.
        trust_code: Allow importing and calling code that the run names.
    """
    settings, snapshot = read_saved_policy(Path(folder).expanduser())
    # An untrusted run must not be able to pass environment variables to an env.
    policy = SavedPolicy(settings.resolve_secrets() if trust_code else settings, snapshot, trust_code)
    mode = None if sample is None else ActionMode.STOCHASTIC if sample else ActionMode.DETERMINISTIC
    return policy.to_function(mode, seed)


def read_saved_policy(path: Path) -> tuple[DeepRlSettings, dict[str, Any]]:
    """Return the settings, with unresolved secrets, and the policy state of the run or snapshot at `path`."""
    config, state = read_policy_state(path)
    settings = validation.parse_stored_config(config)
    assert isinstance(settings, DeepRlSettings)
    return settings, state


def evaluate(
    policy: str | os.PathLike[str] | Function,
    env: str | Function | None = None,
    *,
    episodes: int | None = None,
    cost_limit: float | Mapping[str, float] | None = None,
    seed: int | None = None,
    overrides: Iterable[str] = (),
    label: str | None = None,
    folder: str | os.PathLike[str] | None = None,
    dataset: str | os.PathLike[str] | None = None,
    config_dir: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
) -> EvaluationResult:
    """Score `policy` on fresh episodes, with the verdict of a run, and return the `EvaluationResult`.

    Args:
        policy: A run directory or a snapshot, which acts in its saved mode, or a callable from an observation to an
            action. A callable runs one episode at a time, and its `reset()`, if it has one, is called before each.
        env: As in `train`. By default it is the run's, and a callable requires it.
        episodes: Their number. By default it is as in the run's own test, or for a callable what decides the verdict.
        cost_limit: By default the run's, or for a callable the env's default.
        seed: Seeds the episodes. By default it is the run's, which repeats its own test, or 0 for a callable.
        overrides: `KEY=VALUE` strings for `env.NAME`, `engine`, `cost_limit`, `cost_measure` and `risk_level`.
        label: The name in tables and figures. By default it is that of the callable or the run directory.
        folder: A directory for the results, which `cpid-plot` then shows beside runs. Without it nothing is written.
        dataset: An `.npz` file for the episodes' transitions, under DSRL's keys.
        config_dir: A directory of custom config files, in which `env` is looked up.
        trust_code: Allow importing and calling code that the run names.
    """
    options = ScoringOptions(
        _validate_integer(episodes, "episodes", 1, MAX_EPISODES), _validate_integer(seed, "seed", 0)
    )
    if not (env is None or isinstance(env, str) or callable(env)):
        raise UserError(f"env must be an env's name, or a function that makes the env, not {type(env).__name__}")
    if label is not None and not folder:
        raise UserError("label names the results in a directory; add folder=PATH")
    output_directory, dataset_path = (Path(path).expanduser() if path else None for path in (folder, dataset))
    if output_directory:
        evaluation_files.validate_output_directory(output_directory, "folder", may_hold_controller=True)
    if dataset_path:
        evaluation_files.validate_dataset_path(dataset_path)
    condition, env_function = _create_condition(env, cost_limit, overrides), env if callable(env) else None
    with open_dataset(dataset_path) as writer:
        options = options._replace(dataset=writer)
        if isinstance(policy, str | os.PathLike):
            stored, snapshot = read_saved_policy(path := Path(policy).expanduser())
            settings, name = apply_condition(stored, condition, env_function, config_dir), path.resolve().name
            scorer = StoredPolicyScorer(
                stored, snapshot, settings, [evaluation_files.find_run_directory(path)], trust_code
            )
            (score,) = scorer.score_policy(options).values()
        elif not callable(policy):
            raise UserError(f"policy must be a run directory, a snapshot or a callable, not {type(policy).__name__}")
        elif not (env_function or "env" in condition):
            raise UserError("a callable policy needs env: an env's name, or a function that makes the env")
        else:
            settings, name = compose_env_settings(condition, env_function, config_dir), get_callable_name(policy)
            score = score_controller(policy, settings, options)
    result = EvaluationResult(score.summary, pd.DataFrame(score.episodes))
    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
        write_csv(result.episodes, output_directory / evaluation_files.EPISODES_FILE)
        config = settings.to_config() | ({} if options.seed is None else {"seed": options.seed})
        evaluation_files.write_controller(
            output_directory, name if label is None else str(label), config, result.summary
        )
    return result


def _validate_integer(value: Any, name: str, low: int, high: int = 2**63) -> int | None:
    if value is None:
        return None
    is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
    if not (is_number and low <= value <= high and value % 1 == 0):
        raise UserError(f"{name} must be an integer from {low} to {high:,}, got {value!r}")
    return int(value)


def _create_condition(env: Any, cost_limit: Any, overrides: Iterable[str]) -> dict[str, Any]:
    conditions = parse_conditions(split_overrides(overrides))
    if len(conditions) > 1:
        raise UserError(f"cpid.evaluate takes one value for each setting, got {len(conditions)}; cpid-eval takes lists")
    arguments = {"env": None if callable(env) else env, "cost_limit": to_config_value(cost_limit, "cost_limit")}
    if repeated := [
        key for key, value in (("env", env), ("cost_limit", cost_limit)) if value is not None and key in conditions[0]
    ]:
        raise UserError(f"{repeated[0]} is given both as an argument and in overrides")
    return {key: value for key, value in arguments.items() if value is not None} | conditions[0]
