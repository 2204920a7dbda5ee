"""Reads and writes a run directory. docs/runs.md describes its files."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import pandas as pd

from cpid.core.errors import UserError
from cpid.core.files import (
    CorruptFileError,
    convert_parse_errors,
    dump_yaml,
    lock_directory,
    parse_yaml,
    write_bytes,
    write_json,
)
from cpid.core.run_writer import POLICY_FILE, ROOTS_FILE, SOLUTION_FILE
from cpid.core.secrets import mask_credentials
from cpid.core.status import RunStatus
from cpid.runs import checkpoints, metrics
from cpid.runs.formats import FORMAT, migrate_checkpoint, migrate_config, migrate_summary, read_versioned_json

CONFIG_FILE, METRICS_FILE, SUMMARY_FILE = "config.yaml", "metrics.csv", "summary.json"
CHECKPOINT_FILE, CURVES_FILE, SWEEP_FILE = "checkpoint.npz", "curves.png", "sweep.json"
SNAPSHOT_DIRECTORY, REQUEST_FILE, EVALUATION_FILE = "snapshots", "request.json", "evaluation.json"
CONTROLLER_FILE = "controller.json"
"""Marks a directory that holds the evaluation of a user's callable. It is not a run directory."""
_CHECKPOINT_PENDING = ".checkpoint-pending"
"""Exists from the start of training until the first checkpoint, so that a deleted checkpoint can be detected."""


@dataclass(frozen=True)
class RunDirectory:
    """The files of one run under `path`. Methods that write require the directory's lock, except `create`."""

    path: Path

    @property
    def exists(self) -> bool:
        return (self.path / CONFIG_FILE).is_file()

    def create(self, config: Mapping[str, Any]) -> None:
        """Create the directory with this `config`, or raise if it contains the files of a run."""
        self.path.mkdir(parents=True, exist_ok=True)
        with lock_directory(self.path):
            for name in (
                CONFIG_FILE,
                METRICS_FILE,
                SUMMARY_FILE,
                CHECKPOINT_FILE,
                CURVES_FILE,
                SOLUTION_FILE,
                POLICY_FILE,
                ROOTS_FILE,
                SWEEP_FILE,
                REQUEST_FILE,
            ):
                if (self.path / name).exists():
                    raise UserError(
                        f"{self.path} already holds a run ({name}); "
                        f"choose another hydra.run.dir, or continue it with resume={self.path}"
                    )
            self.write_config(config)

    def write_config(self, config: Mapping[str, Any]) -> None:
        write_bytes(self.path / CONFIG_FILE, dump_yaml({"format": FORMAT, **config}).encode())

    def read_config(self) -> dict[str, Any]:
        """Return the run's `kind` and its settings."""
        if not self.exists:
            raise UserError(f"{self.path} is not a run directory: it has no {CONFIG_FILE}")
        with convert_parse_errors(path := self.path / CONFIG_FILE):
            return migrate_config(parse_yaml(path.read_bytes()), path)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_json(self.path / SUMMARY_FILE, {"format": FORMAT} | dict(summary) | {"format": FORMAT})

    def read_summary(self) -> dict[str, Any]:
        """Return the summary, which is empty until the run starts. Resuming rewrites a corrupt one."""
        if not (path := self.path / SUMMARY_FILE).exists():
            return {}
        try:
            summary = read_versioned_json(path)
            with convert_parse_errors(path):
                RunStatus(summary.get("status", RunStatus.WAITING))
        except CorruptFileError:
            return {"status": RunStatus.DAMAGED.value, "message": f"{path} is damaged; resume the run to rewrite it."}
        return migrate_summary(summary)

    def read_status(self) -> RunStatus:
        return RunStatus(self.read_summary().get("status", RunStatus.WAITING))

    def update_status(self, status: RunStatus, message: str, **entries: Any) -> None:
        """Update `status`, `message` and `entries` in the summary, and keep the results that it already holds."""
        self.write_summary(self.read_summary() | {"status": status, "message": message, **entries})

    def read_request(self) -> dict[str, Any]:
        """Return the setting changes that a resume has requested and the job has not yet applied."""
        with convert_parse_errors(path := self.path / REQUEST_FILE, "Delete it."):
            return json.loads(path.read_bytes()) if path.exists() else {}

    def write_request(self, changes: Mapping[str, Any]) -> None:
        """Store the requested setting `changes`, or delete the request if there are none."""
        if changes:
            write_json(self.path / REQUEST_FILE, mask_credentials(dict(changes)))
        else:
            (self.path / REQUEST_FILE).unlink(missing_ok=True)

    @property
    def has_work_left(self) -> bool:
        return not self.read_status().is_complete or (self.path / REQUEST_FILE).exists()

    def write_table(self, name: str, columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
        write_bytes(self.path / name, metrics.format_table(columns, rows))

    def read_metrics(self, name: str = METRICS_FILE) -> pd.DataFrame:
        """Return `metrics.csv`, or the result table `name`."""
        with convert_parse_errors(path := self.path / name):
            return metrics.parse_csv(metrics.read_complete_rows(path) if name == METRICS_FILE else path.read_bytes())

    def read_checkpoint(self, with_arrays: bool = True) -> dict[str, Any] | None:
        """Return the checkpoint in the current format, or None if there is none."""
        if not (path := self.path / CHECKPOINT_FILE).exists():
            return None
        state = checkpoints.read_checkpoint(path, with_arrays)
        # Format 1 stores no config in the checkpoint.
        return migrate_checkpoint(state, self.read_config()) if state["format"] == 1 else state

    def write_checkpoint(self, state: Mapping[str, Any]) -> None:
        checkpoints.write_checkpoint(self.path / CHECKPOINT_FILE, state)
        (self.path / _CHECKPOINT_PENDING).unlink(missing_ok=True)

    def mark_checkpoint_pending(self) -> None:
        """Record that training starts from step 0, so that its outputs may be overwritten until a checkpoint exists."""
        (self.path / _CHECKPOINT_PENDING).touch()

    def check_resumable(self) -> None:
        """Raise if the checkpoint has been deleted, since training would restart and overwrite the run's outputs."""
        if (self.path / CHECKPOINT_FILE).exists() or (self.path / _CHECKPOINT_PENDING).exists():
            return
        has_results = self.read_status().is_complete or any(
            (self.path / name).exists() for name in (SNAPSHOT_DIRECTORY, SOLUTION_FILE)
        )
        if has_results or metrics.read_complete_rows(self.path / METRICS_FILE).count(b"\n") > 1:
            raise UserError(
                f"{self.path / CHECKPOINT_FILE} is missing, and restarting from step 0 would overwrite the run's "
                f"metrics and results. {checkpoints.RESTORE_ADVICE}"
            )

    def write_snapshot(self, config: Mapping[str, Any], steps: int, state: Mapping[str, Any]) -> None:
        (self.path / SNAPSHOT_DIRECTORY).mkdir(exist_ok=True)
        checkpoints.write_checkpoint(
            self.path / SNAPSHOT_DIRECTORY / f"{steps}.npz", {"config": config, "trainer": state}
        )

    def archive_evaluation(self, unless_steps: int | None) -> None:
        """Move `evaluation.json` to the snapshots, unless it is about the policy after `unless_steps` steps."""
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # It is absent, or not cpid-eval's.
            if (steps := int(json.loads((path := self.path / EVALUATION_FILE).read_bytes())["steps"])) != unless_steps:
                (self.path / SNAPSHOT_DIRECTORY).mkdir(exist_ok=True)
                path.replace(self.path / SNAPSHOT_DIRECTORY / f"{steps}.json")

    def find_delivered_policy(self) -> Path:
        """Return the file of the policy that the summary's results describe, or the checkpoint if it has none."""
        summary = self.read_summary()
        # Training continues past those results only while the run is incomplete.
        if "action_mode" in summary and not RunStatus(summary["status"]).is_complete:
            checkpoint = self.read_checkpoint(with_arrays=False)
            if checkpoint and not describes_policy(summary, checkpoint["trainer"]):
                if (snapshot := self.path / SNAPSHOT_DIRECTORY / f"{int(summary['steps'])}.npz").is_file():
                    return snapshot
                raise UserError(
                    f"the results in {self.path / SUMMARY_FILE} are about {snapshot}, which is missing. Finish the "
                    f"run with cpid-run resume={self.path}, or name its latest policy: {self.path / CHECKPOINT_FILE}"
                )
        return self.path / CHECKPOINT_FILE


def describes_policy(summary: Mapping[str, Any], state: Mapping[str, Any]) -> bool:
    """Return whether `summary` has results, and they are about the policy in the trainer `state`."""
    return all(summary.get(key) == state[key] for key in ("steps", "action_mode"))


def find_policy_file(path: Path) -> Path:
    """Return the file that `path` denotes: a run directory's policy, or a snapshot, whose suffix is optional."""
    if path.is_dir():
        return RunDirectory(path).find_delivered_policy()
    if (
        file := path if path.is_file() else path.with_name(f"{path.name}.npz")
    ).is_file() or file.name == CHECKPOINT_FILE:
        return file
    if path.parent.name == SNAPSHOT_DIRECTORY and path.parent.is_dir():
        names = sorted((file.name for file in path.parent.glob("*.npz")), key=lambda name: (len(name), name))
        raise UserError(f"there is no snapshot {path}; that directory has {', '.join(names[-20:])}")
    return path / CHECKPOINT_FILE


def read_policy_state(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the config and the trainer state of the snapshot, or of the run directory's policy, at `path`."""
    if (file := find_policy_file(path)).name != CHECKPOINT_FILE:
        snapshot = checkpoints.read_checkpoint(file)
        return snapshot["config"], snapshot["trainer"]
    run_directory = RunDirectory(path := file.parent)
    checkpoint = run_directory.read_checkpoint()
    config = checkpoint["config"] if checkpoint else run_directory.read_config()
    if config["kind"] != "deep":
        raise UserError(f"{path} is a run on a finite MDP, whose results are exact; its policy is in solution.csv")
    if checkpoint is None:
        if run_directory.read_status().is_complete:
            raise UserError(f"{file} is missing. {checkpoints.RESTORE_ADVICE}")
        raise UserError(f"{path} has no checkpoint yet; try cpid-run resume={path}")
    return config, checkpoint["trainer"]
