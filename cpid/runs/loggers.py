"""Loggers that send metrics to a dashboard, in addition to `metrics.csv`."""

import math
import os
import sys
import textwrap
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Protocol

lazy import wandb
lazy from tensorboard.compat.proto.event_pb2 import Event, SessionLog
lazy from tensorboard.compat.proto.summary_pb2 import Summary
lazy from tensorboard.plugins.text.summary_v2 import text_pb
lazy from tensorboard.summary.writer.record_writer import RecordWriter

from cpid.core.components import TARGET_KEY, ComponentSpec
from cpid.core.errors import UserError, format_error, redact_secrets, suggest_name
from cpid.core.files import dump_yaml
from cpid.core.secrets import collect_credentials, resolve_references
from cpid.core.settings import Settings
from cpid.core.status import RunStatus
from cpid.runs.run_directory import SWEEP_FILE

# Planning can log a hundred thousand rows a second.
_ROWS_PER_CALL, _ROWS_BEFORE_SUBSAMPLING = 10, 5000


class RunInfo(NamedTuple):
    """The `run` argument of a logger's constructor."""

    folder: Path
    group: str | None
    """The name of the sweep that the run is a job of."""
    settings: dict[str, Any]
    step: int
    """The step that the run resumes from. Any later step that was logged will be logged again."""


class Logger(Protocol):
    """Constructed with `run=`, a `RunInfo`, and its configured arguments. A custom logger may omit `close`."""

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def close(self, summary: Mapping[str, Any]) -> None: ...


class TensorBoardLogger:
    """Writes event files directly: TensorBoard's threaded writer blocks indefinitely after a failed write."""

    def __init__(self, run: RunInfo) -> None:
        (directory := run.folder / "tensorboard").mkdir(exist_ok=True)
        self._writer = RecordWriter((directory / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}").open("wb"))
        self._write_event(file_version="brain.Event:2")
        # This event makes TensorBoard discard what an earlier attempt logged after its checkpoint.
        self._write_event(step=run.step + 1, session_log=SessionLog(status=SessionLog.START))
        self._write_event(step=run.step, summary=text_pb("settings", textwrap.indent(dump_yaml(run.settings), "    ")))

    def _write_event(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()

    def log(self, step: int, values: dict[str, float]) -> None:
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._write_event(step=step, summary=Summary(value=scalars))

    def close(self, summary: Mapping[str, Any]) -> None:
        self._writer.close()


class WandbLogger:
    """Logs to Weights & Biases. `arguments` are passed to `wandb.init`."""

    def __init__(self, run: RunInfo, **arguments: Any) -> None:
        (id_file := run.folder / "wandb" / "id").parent.mkdir(exist_ok=True)
        if not id_file.exists():
            id_file.write_text(uuid.uuid4().hex)
        init_arguments: dict[str, Any] = {
            "id": id_file.read_text(),
            "resume": "allow",
            "reinit": "create_new",
            "dir": run.folder,
        }
        init_arguments |= {"name": run.folder.name, "group": run.group, "config": run.settings}
        init_arguments |= arguments
        init_arguments["settings"] = {"console": "off", **arguments.get("settings", {})}
        # W&B uploads `sys.argv`, which may contain a literal credential.
        argv, sys.argv = sys.argv, list(map(redact_secrets, sys.argv))
        try:
            self.run = wandb.init(**init_arguments)
        finally:
            sys.argv = argv

    def log(self, step: int, values: dict[str, float]) -> None:
        self.run.log(values, step=step, commit=True)

    def close(self, summary: Mapping[str, Any]) -> None:
        self.run.summary.update({f"final/{name}": value for name, value in summary.items()})
        self.run.finish(exit_code=int(summary["status"] == RunStatus.FAILED))


_BUILTIN_LOGGERS: dict[str, Callable[..., Logger]] = {"tensorboard": TensorBoardLogger, "wandb": WandbLogger}


def get_logger_factory(config: Mapping[str, Any], run: RunInfo | None = None) -> Callable[[], Logger]:
    """Return the constructor for the `logger` section `config`, with its secrets resolved, or raise."""
    collect_credentials([config])  # Registers them for redaction.
    arguments = resolve_references({key: value for key, value in config.items() if key != "name"}, "logger")
    if TARGET_KEY in arguments:
        return ComponentSpec("logger", arguments).bind_arguments(run=run)
    if (name := str(config.get("name"))) not in _BUILTIN_LOGGERS:
        hint = suggest_name(name, _BUILTIN_LOGGERS, "logger=")
        raise UserError(f"add logger=tensorboard, logger=wandb or logger.{TARGET_KEY}{hint}")
    if not find_spec(name):
        raise UserError(f'logger={name} needs the {name} extra; in the clone, run pip install ".[{name}]"')
    if arguments:
        constructor = wandb.init if name == "wandb" else partial(_BUILTIN_LOGGERS[name], run)
        ComponentSpec("logger", {TARGET_KEY: name, **arguments}, constructor).bind_arguments()
    return partial(_BUILTIN_LOGGERS[name], run, **arguments)


class FaultTolerantLogger:
    """Forwards metrics to the configured logger, and disables it with a warning if it raises."""

    def __init__(self, settings: Settings, directory: Path, step: int) -> None:
        self.step_column, self.row_count, self.logger = settings.get_budget().column, 0, None
        directory = directory.absolute()
        group = directory.parent.name if (directory.parent / SWEEP_FILE).exists() else None
        run = RunInfo(directory, group, settings.to_config(), step)
        with self._disable_on_error():
            self.logger = get_logger_factory(settings.logger or {}, run)()

    @contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            print(
                f"warning: the logger failed, and the run continues without it: {format_error(error)}", file=sys.stderr
            )
            logger, self.logger = self.logger, None
            with suppress(Exception):
                if logger:
                    logger.close({"status": RunStatus.FAILED.value, "message": format_error(error)})

    def log(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self.row_count += len(rows)
        stride = math.ceil(len(rows) / _ROWS_PER_CALL) if self.row_count > _ROWS_BEFORE_SUBSAMPLING else 1
        with self._disable_on_error():
            for row in rows[(len(rows) - 1) % stride :: stride] if self.logger else ():
                numbers = {name: float(value) for name, value in row.items() if isinstance(value, int | float)}
                self.logger.log(int(row[self.step_column]), numbers)  # type: ignore[union-attr]

    def close(self, summary: Mapping[str, Any]) -> None:
        logger, self.logger = self.logger, None
        with self._disable_on_error():
            if hasattr(logger, "close"):
                logger.close(summary)  # type: ignore[union-attr]
