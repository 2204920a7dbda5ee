"""The main function of `cpid-run`: composes and validates every job, then starts or resumes a run or a sweep."""

import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import OmegaConf

from cpid import api
from cpid.cli import common as cli
from cpid.cli import show_config, sweeps
from cpid.cli.preloading import preload_trainer, prepare_process
from cpid.config import resume, validation
from cpid.config.compose import Composer, escape_interpolations
from cpid.config.input_digests import compute_file_digests
from cpid.config.launcher import apply_launcher_overrides, get_launcher_config
from cpid.config.overrides import Choices, Overrides, parse_overrides
from cpid.config.session import Session
from cpid.core.errors import EXPECTED_ERRORS, UserError, format_error
from cpid.core.files import create_unique_directory, format_directory_name
from cpid.core.secrets import collect_credentials, export_variables
from cpid.core.settings import Settings
from cpid.core.status import RunStatus
from cpid.runs.job import InterruptHandler, Job
from cpid.runs.run_directory import SWEEP_FILE, RunDirectory
from cpid.runs.sweep import Sweep

type Command = Callable[[], int]
"""Returns the exit code."""


def run_command(arguments: Namespace) -> int:
    """Do what the parsed command line `arguments` request, and return the exit code."""
    overrides = Overrides.from_arguments(arguments.settings)
    if (arguments.resolve or arguments.package) and not arguments.cfg:
        raise UserError("--resolve and --package require --cfg")
    # The command runs after the session has ended, because a custom env may initialize Hydra itself.
    with Session(arguments.config_dirs, arguments.config_name, overrides.hydra).activate_hydra() as session:
        if arguments.list:
            return show_config.print_options(session)
        choices = parse_overrides(overrides.settings, session.list_options)
        prepare = _prepare_resume if "resume" in overrides.directories else _prepare_new_jobs
        command = prepare(arguments, overrides, choices, session)
    return command()


def _prepare_new_jobs(arguments: Namespace, overrides: Overrides, choices: Choices, session: Session) -> Command:
    composer = Composer(session)
    composed = composer.compose_first_job(choices)
    has_several_values = any(len(values) > 1 for values in choices.values())
    is_sweep = arguments.multirun or composed.hydra.mode == RunMode.MULTIRUN or "runs" in composed
    if "experiment" in choices:
        is_sweep |= bool(has_several_values or "hydra.sweep.dir" in overrides.directories or overrides.launcher)
    directory_key = "hydra.sweep.dir" if is_sweep else "hydra.run.dir"
    _validate_mode(directory_key, is_sweep, overrides, choices)
    job_overrides = composer.expand_jobs(choices, is_sweep)
    job_settings = [composer.compose_settings(values) for values in job_overrides]
    hydra_node: Any = OmegaConf.to_container(composed.hydra, enum_to_str=True)
    hydra_node["runtime"]["cwd"] = escape_interpolations(str(Path.cwd()))  # The composed config is cached.
    output_node = hydra_node["sweep" if is_sweep else "run"]
    output_node["dir"] = overrides.directories.get(directory_key, output_node["dir"])

    def resolve_interpolations(node: Any, job_index: int = 0) -> Any:
        if "${" not in repr(node):
            return node
        config = escape_interpolations(job_settings[job_index].to_config())
        return composer.resolve_interpolations(node, config, job_overrides[job_index], job_index)

    directory = resolve_interpolations(output_node["dir"])
    if arguments.cfg:
        hydra_node = resolve_interpolations(hydra_node) if arguments.resolve else hydra_node
        return partial(show_config.print_configs, job_settings, hydra_node, arguments)

    def get_output_directory() -> Path:
        if directory:
            return Path(str(directory)).expanduser()
        return create_unique_directory(Path("outputs"), _format_directory_name(job_settings[0], choices, is_sweep))

    if not is_sweep:
        return partial(_start_run, job_settings[0], get_output_directory)
    names = [resolve_interpolations(output_node["subdir"], job_index) for job_index in range(len(job_settings))]
    jobs = list(map(sweeps.JobSpec, job_overrides, job_settings, names, strict=True))
    launcher = get_launcher_config(composed)
    launcher |= resolve_interpolations({key: value for key, value in launcher.items() if "${hydra." not in str(value)})
    return partial(sweeps.start_sweep, jobs, launcher, get_output_directory)


def _validate_mode(directory_key: str, is_sweep: bool, overrides: Overrides, choices: Choices) -> None:
    if other_keys := [key for key in overrides.directories if key != directory_key]:
        raise UserError(f"{other_keys[0]} does not apply here; {directory_key} names the output directory")
    if overrides.launcher and not is_sweep:
        raise UserError(f"{overrides.launcher[0]} applies to sweeps; add -m")
    swept_keys = [key for key, values in choices.items() if len(values) > 1]
    if swept_keys and (directory_key == "resume" or not is_sweep):
        advice = "or add jobs to a sweep with -m and its hydra.sweep.dir" if is_sweep else "or start a sweep with -m"
        raise UserError(f"{swept_keys[0]} has several values; give one, {advice}")


def _format_directory_name(first_job: Settings, choices: Choices, is_sweep: bool) -> str:
    names = choices.get("experiment") or [
        *choices.get("algo", [first_job.algo.name]),
        *choices.get("env", [first_job.env.name]),
    ]
    segments = ["sweep"] if is_sweep and "experiment" not in choices else []
    segments += map(str, names)
    for key, values in choices.items():
        if key not in ("algo", "env", "experiment"):
            segments.append(sweeps.format_name_segment(key, values[0]) if len(values) == 1 else key)
    return format_directory_name(segments)


def _start_run(settings: Settings, get_output_directory: Callable[[], Path]) -> int:
    with prepare_process(settings):
        validation.check_inputs(settings)
        validation.check_device(settings)
        settings.input_digests = compute_file_digests(settings)
        run_directory = RunDirectory(get_output_directory())
        run_directory.create(settings.to_config())
        with export_variables(collect_credentials([settings.logger])):
            return _run_job(run_directory, {})


def _prepare_resume(arguments: Namespace, overrides: Overrides, choices: Choices, session: Session) -> Command:
    path = Path(overrides.directories["resume"]).expanduser()
    is_sweep = (path / SWEEP_FILE).exists()
    _validate_mode("resume", is_sweep, overrides, choices)
    if arguments.config_name:
        raise UserError("a resumed run keeps its own settings; drop --config-name")
    changes = {key: values[0] for key, values in choices.items()}
    if logger_overrides := {key: changes.pop(key) for key in list(changes) if key.partition(".")[0] == "logger"}:
        changes["logger"] = Composer(session).compose_settings(logger_overrides).logger
    sweep = Sweep.read(path) if is_sweep else None
    if arguments.cfg:
        run_directories = sweep.list_run_directories() if sweep else [RunDirectory(path)]
        job_settings = [resume.apply_resume_overrides(run_directory, changes) for run_directory in run_directories]
        return partial(show_config.print_configs, job_settings, {}, arguments)
    if sweep:
        launcher = apply_launcher_overrides(sweep.launcher, overrides.launcher, session)
        return partial(sweeps.resume_sweep, sweep, changes, launcher)
    return partial(_resume_run, RunDirectory(path), changes)


def _resume_run(run_directory: RunDirectory, changes: Mapping[str, Any]) -> int:
    with prepare_process(resume.apply_resume_overrides(run_directory, changes)):
        resume.validate_resume(run_directory, changes)
        return _run_job(run_directory, changes)


def _preload_job(job: Job) -> None:
    try:
        preload_trainer(job.settings)
    except BaseException:
        if job.interrupt_handler.is_interrupted:
            job.writer.record_failure(RunStatus.INTERRUPTED, "Interrupted.")
        raise


def _run_job(run_directory: RunDirectory, changes: Mapping[str, Any]) -> int:
    job = None
    with InterruptHandler().install_handlers() as handler:
        try:
            with api.open_job(run_directory, changes, quiet=False, interrupt_handler=handler) as job:
                if job:
                    _preload_job(job)
                    job.run()
            status, message = run_directory.read_status(), run_directory.read_summary()["message"]
        except BaseException as error:
            # A `UserError` that left the run unchanged is a usage error, which has another exit code.
            is_usage_error = isinstance(error, UserError) and not (job and job.writer.has_recorded_failure)
            if handler.is_interrupted or isinstance(error, KeyboardInterrupt):
                status, message = RunStatus.INTERRUPTED, "Interrupted."
            elif isinstance(error, EXPECTED_ERRORS) and not is_usage_error:
                status, message = RunStatus.FAILED, format_error(error)
            else:
                raise
    print(message, file=sys.stderr if status == RunStatus.FAILED else sys.stdout)
    return cli.print_result_path(run_directory.path, cli.EXIT_CODES[status])
