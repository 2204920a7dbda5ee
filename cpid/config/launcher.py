"""The config of the Hydra launcher that runs a sweep's jobs."""

import shutil
from collections.abc import Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from cpid.config.session import Session
from cpid.core.errors import UserError

_OPTIONS = {"JoblibLauncher": "joblib", "SlurmLauncher": "submitit_slurm", "LocalLauncher": "submitit_local"}

type LauncherConfig = dict[str, Any]
"""Hydra's `hydra.launcher` node."""


def get_launcher_option(config: LauncherConfig) -> str:
    """Return the option of the group `hydra/launcher` whose class `config` names."""
    if not (option := _OPTIONS.get(config["_target_"].rpartition(".")[2])):
        raise UserError("hydra/launcher must be joblib, slurm or submitit_local; hydra.launcher.n_jobs=1 runs serially")
    return option


def is_slurm(config: LauncherConfig) -> bool:
    return get_launcher_option(config) == "submitit_slurm"


def validate_launcher(config: LauncherConfig) -> None:
    """Raise if the launcher cannot run on this machine."""
    for command in ("sbatch", "squeue") if is_slurm(config) else ():
        if not shutil.which(command):
            raise UserError(f"this machine has no Slurm ({command} is not on the PATH); choose hydra/launcher=joblib")


def get_launcher_config(composed: DictConfig) -> LauncherConfig:
    return OmegaConf.to_container(composed.hydra.launcher)  # type: ignore[return-value]


def apply_launcher_overrides(
    stored: LauncherConfig | list[str], overrides: Sequence[str], session: Session
) -> LauncherConfig:
    """Return a sweep's `stored` launcher with `overrides` applied. Choosing a launcher discards the stored settings."""
    if any(override.lstrip("+").startswith("hydra/launcher") for override in overrides):
        stored = []
    stored_overrides = stored if isinstance(stored, list) else [f"hydra/launcher={get_launcher_option(stored)}"]
    config = get_launcher_config(session.compose({}, hydra_overrides=[*stored_overrides, *overrides]))
    if isinstance(stored, list):
        return config
    keys = [override.partition("=")[0].split(".") for override in overrides]
    return stored | {key[2]: config[key[2]] for key in keys if len(key) > 2}
