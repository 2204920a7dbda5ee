"""Writers for the outputs of a run: to a run directory, or only to memory."""

import platform
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

lazy import pandas as pd

from cpid.core.errors import UserError
from cpid.core.settings import Settings
from cpid.core.status import RunStatus
from cpid.runs import checkpoints, metrics
from cpid.runs.loggers import FaultTolerantLogger
from cpid.runs.protocols import PolicyTrainer, Row, TrainerProtocol
from cpid.runs.replay_files import ReplayFiles
from cpid.runs.run_directory import METRICS_FILE, RunDirectory, describes_policy

_PACKAGES = ("cpid", "gymnasium", "hydra-core", "mujoco-core", "numba", "numpy", "scipy", "torch")
# Reading a version parses all of the package's metadata, and a sweep's process runs many jobs.
_get_package_version = cache(metadata.version)


def _get_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: _get_package_version(name) for name in _PACKAGES}


class InMemoryRunWriter:
    """Writes no files. Its tables are still converted to CSV and back, so that they equal a run directory's."""

    resumed_checkpoint = None
    has_recorded_failure = False

    def __init__(self) -> None:
        self._rows: list[Row] = []
        self._tables: dict[str, bytes] = {}
        self._summary: dict[str, Any] = {}

    def start_run(self, trainer: TrainerProtocol) -> None:
        pass

    def log_rows(self, rows: Sequence[Row]) -> None:
        self._rows += rows

    def save_checkpoint(self, trainer: TrainerProtocol, position: int, seconds: float) -> None:
        pass

    def save_snapshot(self, trainer: PolicyTrainer, position: int) -> None:
        pass

    def finish_run(self, summary: Mapping[str, Any]) -> None:
        self._summary = {**summary, "versions": _get_versions()}

    def record_failure(self, status: RunStatus, message: str) -> None:
        pass

    def read_summary(self) -> dict[str, Any]:
        return self._summary

    def read_metrics(self, name: str = METRICS_FILE) -> pd.DataFrame:
        if name == METRICS_FILE:
            columns = list(dict.fromkeys(column for row in self._rows for column in row))
            self._tables[name] = metrics.format_csv([columns, *(map(row.get, columns) for row in self._rows)])
        return metrics.parse_csv(self._tables[name])

    def write_table(self, name: str, columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
        self._tables[name] = metrics.format_table(columns, rows)


class DirectoryRunWriter:
    """Writes to `run_directory`, whose lock the caller holds. A complete run is not modified before `start_run`."""

    def __init__(self, run_directory: RunDirectory, settings: Settings) -> None:
        run_directory.check_resumable()
        self.run_directory, self.settings, self.config = run_directory, settings, settings.to_config()
        self.resumed_checkpoint = run_directory.read_checkpoint()
        checkpoint = self.resumed_checkpoint or {}
        if checkpoint.get("unsaved"):
            raise UserError(
                f"{run_directory.path} cannot resume, because its {checkpoint['unsaved'][0]} has no state_dict and "
                "load_state_dict. Add them, and start a new run; init= starts one from this run's networks"
            )
        self._metrics_log = metrics.MetricsLog(
            run_directory.path / METRICS_FILE,
            checkpoint.get("rows", 0),
            checkpoint.get("columns", ()),
            checkpoint.get("fixed_columns", False),
        )
        self._is_complete = run_directory.read_status().is_complete
        self._replay_files: ReplayFiles | None = None
        self._logger: FaultTolerantLogger | None = None
        self.has_recorded_failure = False

    def start_run(self, trainer: TrainerProtocol) -> None:
        """Store the new settings, now that `trainer` is restored. The run can resume after a crash at any write."""
        run_directory, checkpoint = self.run_directory, self.resumed_checkpoint
        position = checkpoint["position"] if checkpoint else 0
        length_key = self.settings.get_budget().length_key
        if isinstance(trainer, PolicyTrainer) and trainer.replay_buffer:
            self._replay_files = ReplayFiles(run_directory.path, trainer.replay_buffer)
        if checkpoint and isinstance(trainer, PolicyTrainer):
            # The run delivers this snapshot for as long as the summary keeps its results.
            if describes_policy(summary := run_directory.read_summary(), checkpoint["trainer"]):
                run_directory.write_snapshot(checkpoint["config"], position, trainer.create_snapshot())
            run_directory.archive_evaluation(unless_steps=summary.get("steps"))
        if not checkpoint:
            run_directory.mark_checkpoint_pending()
        elif length_key and self.config[length_key] != checkpoint["config"][length_key]:
            run_directory.write_request({length_key: self.config[length_key]})
            min_length = checkpoints.get_min_length(checkpoint, checkpoint["config"][length_key])
            run_directory.write_checkpoint(checkpoint | {"config": self.config, "least_length": min_length})
        if run_directory.read_config() != self.config:
            run_directory.write_config(self.config)
        run_directory.update_status(RunStatus.RUNNING, "Running.", versions=_get_versions())
        self._is_complete = False
        run_directory.write_request({})
        self._metrics_log.open()
        if self.settings.logger:
            self._logger = FaultTolerantLogger(self.settings, run_directory.path, position)

    def log_rows(self, rows: Sequence[Row]) -> None:
        self._metrics_log.write(rows)
        if self._logger:
            self._logger.log(rows)

    def save_checkpoint(self, trainer: TrainerProtocol, position: int, seconds: float) -> None:
        log = self._metrics_log
        log.sync_file()
        progress = {"seconds": seconds, "position": position}
        table = {"rows": log.row_count, "columns": log.columns, "fixed_columns": log.fixed_columns}
        if self._replay_files:
            self._replay_files.save_new_rows()
        self.run_directory.write_checkpoint(
            {"config": self.config, **progress, **table, "trainer": trainer.state_dict()}
        )
        if self._replay_files:
            self._replay_files.delete_overwritten_rows()

    def save_snapshot(self, trainer: PolicyTrainer, position: int) -> None:
        self.run_directory.write_snapshot(self.config, position, trainer.create_snapshot())

    def finish_run(self, summary: Mapping[str, Any]) -> None:
        self.run_directory.archive_evaluation(unless_steps=summary.get("steps"))
        self.run_directory.write_summary({**summary, "versions": _get_versions()})
        self._close_outputs(summary)

    def record_failure(self, status: RunStatus, message: str) -> None:
        self.has_recorded_failure = not self._is_complete
        # The cause may be a full disk, and the original error is more informative than a second one.
        with suppress(OSError):
            if self.has_recorded_failure:
                self.run_directory.update_status(status, message)
        self._close_outputs({"status": status.value, "message": message})

    def read_metrics(self) -> pd.DataFrame:
        return self.run_directory.read_metrics()

    def write_table(self, name: str, columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
        self.run_directory.write_table(name, columns, rows)

    def _close_outputs(self, summary: Mapping[str, Any]) -> None:
        self._metrics_log.close()
        if self._logger:
            self._logger.close(summary)
