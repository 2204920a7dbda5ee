"""Validates that a stored run can be resumed, and applies the setting changes that a resume allows."""

from collections.abc import Mapping
from typing import Any

from cpid.config import validation
from cpid.config.input_digests import verify_input_digests
from cpid.core.errors import UserError
from cpid.core.keys import find_differences
from cpid.core.settings import Settings
from cpid.runs.checkpoints import get_min_length
from cpid.runs.loggers import get_logger_factory
from cpid.runs.run_directory import CONFIG_FILE, RunDirectory

RUNTIME_KEYS = ("threads", "device", "logger")
"""The settings that do not affect a run's results."""


def apply_resume_overrides(run_directory: RunDirectory, changes: Mapping[str, Any]) -> Settings:
    """Return the stored settings with the pending request and `changes` applied, or raise. Nothing is written."""
    stored_config, request = run_directory.read_config(), run_directory.read_request()
    stored_settings = validation.parse_stored_config(stored_config)
    length_key = stored_settings.get_budget().length_key
    allowed_keys = [key for key in (length_key, *RUNTIME_KEYS) if key]
    if rejected_keys := [key for key in changes if key not in allowed_keys]:
        raise UserError(f"{rejected_keys[0]} cannot change on resume, only {', '.join(allowed_keys)}; start a new run")
    run_directory.read_summary()  # Raises if it has a newer format.
    # `model_dump` masks a literal credential, which a run of format 2 may have stored.
    settings = validation.validate_config(
        {**stored_settings.model_dump(), "logger": stored_settings.logger, **request, **changes}
    )
    if checkpoint := run_directory.read_checkpoint(with_arrays=False):
        trained_settings = validation.parse_stored_config(checkpoint["config"])
        for key, value, trained_value in find_differences(stored_settings.to_config(), trained_settings.to_config()):
            if key.partition(".")[0] not in (*RUNTIME_KEYS, *request):
                advice = f"and resume with {key}={value}" if key == length_key else "or start a new run"
                raise UserError(
                    f"{run_directory.path / CONFIG_FILE} has been edited: it has {key}={value}, "
                    f"and the run was trained with {trained_value}. Restore that value, {advice}"
                )
        min_length = get_min_length(checkpoint, trained_settings.get_budget().total)
        if settings.get_budget().total < min_length:
            raise UserError(f"{length_key} cannot be less than the {min_length} that {run_directory.path} has done")
    return settings


def validate_resume(run_directory: RunDirectory, changes: Mapping[str, Any], check_device: bool = True) -> None:
    """Raise if the run cannot be resumed on this machine with `changes`."""
    settings = apply_resume_overrides(run_directory, changes)
    will_train = (
        run_directory.has_work_left
        or settings.get_budget() != validation.parse_stored_config(run_directory.read_config()).get_budget()
    )
    if "logger" in changes and settings.logger:
        get_logger_factory(settings.logger)
    if will_train:
        run_directory.check_resumable()
        validation.check_inputs(settings, is_new=False)
    verify_input_digests(run_directory, settings, allow_missing=not will_train)
    if check_device and (will_train or "device" in changes):
        validation.check_device(settings)
