"""Finds the policies under a path, and chooses and checks the paths of an evaluation's outputs."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cpid.core.errors import UserError
from cpid.core.files import write_bytes
from cpid.runs.formats import FORMAT
from cpid.runs.run_directory import CHECKPOINT_FILE, CONFIG_FILE, CONTROLLER_FILE, SNAPSHOT_DIRECTORY, SWEEP_FILE

EPISODES_FILE, REPORTS_DIRECTORY = "episodes.csv", "evaluations"
_CONTROLLER_SETTINGS = ("env", "cost_limit", "cost_measure", "risk_level", "seed")


def list_snapshots(path: Path) -> list[Path]:
    """Return the snapshots in the order of their steps, if `path` is a run's directory of them."""
    if path.resolve().name != SNAPSHOT_DIRECTORY:
        return []
    return sorted((file for file in path.glob("*.npz") if file.stem.isdecimal()), key=lambda file: int(file.stem))


def find_run_directory(path: Path) -> Path:
    """Return the run directory that holds the policy or the snapshots at `path`, or `path` itself if there is none."""
    if path.is_dir():
        return path.resolve().parent if list_snapshots(path) else path
    if path.parent.name == SNAPSHOT_DIRECTORY:
        return path.parent.parent
    return path.parent if path.stem == Path(CHECKPOINT_FILE).stem else path


def validate_output_directory(path: Path, option: str, may_hold_controller: bool = False) -> None:
    """Raise if `path`, the value of `option`, holds other results."""
    if path.exists() and not path.is_dir():
        raise UserError(f"{option} must be a directory, and {path} is a file")
    for name in (CONFIG_FILE, SWEEP_FILE, *(() if may_hold_controller else (CONTROLLER_FILE,))):
        if (path / name).exists():
            raise UserError(f"{path} already holds results ({name}); give {option} another directory")


def validate_dataset_path(path: Path) -> None:
    """Raise if a dataset at `path` would replace anything but a dataset, or would be taken for a run's policy."""
    if path.suffix != ".npz":
        raise UserError(f"a dataset's name must end in .npz, got {path}")
    if path.name == CHECKPOINT_FILE or path.resolve().parent.name == SNAPSHOT_DIRECTORY:
        raise UserError(f"{path} is where a run keeps its policies; write the dataset elsewhere")
    if path.exists() and not (zipfile.is_zipfile(path) and zipfile.Path(path, "timeouts.npy").exists()):
        raise UserError(f"{path} exists and is not a dataset; choose another name")


def write_controller(directory: Path, label: str, config: Mapping[str, Any], summary: Mapping[str, Any]) -> None:
    """Write the file through which tables and figures show an evaluation beside runs."""
    content = {
        "format": FORMAT,
        "label": label,
        **{key: config[key] for key in _CONTROLLER_SETTINGS},
        "summary": summary,
    }
    # An env's arguments may be infinite, or dates from YAML, which `write_json` rejects.
    write_bytes(directory / CONTROLLER_FILE, json.dumps(content, indent=2, default=str).encode() + b"\n")
