"""The training loop of every run, from the command line and from `cpid.train`."""

import signal
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cpid.core.errors import convert_system_exit, format_error
from cpid.core.settings import Settings
from cpid.core.status import RunStatus
from cpid.runs.progress import EvaluationProgress, Progress
from cpid.runs.protocols import PolicyTrainer, Row, TrainerProtocol
from cpid.runs.run_directory import read_policy_state
from cpid.runs.run_writers import DirectoryRunWriter, InMemoryRunWriter
from cpid.safe_rl.settings import DeepRlSettings

CHECKPOINT_SECONDS = 5.0


class InterruptHandler:
    """Raises `KeyboardInterrupt` on SIGINT or SIGTERM, and sets `is_interrupted` in case a library catches it."""

    is_interrupted = False

    def _handle_signal(self, signal_number: int, frame: Any) -> None:
        if not self.is_interrupted:
            self.is_interrupted = True
            raise KeyboardInterrupt

    @contextmanager
    def install_handlers(self) -> Iterator[InterruptHandler]:
        """Install the signal handlers for the duration of the block."""
        # submitit installs a SIGTERM handler, on which its requeueing depends.
        signals = [signal.SIGINT] if callable(signal.getsignal(signal.SIGTERM)) else [signal.SIGINT, signal.SIGTERM]
        previous_handlers = {number: signal.signal(number, self._handle_signal) for number in signals}
        try:
            yield self
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)


@dataclass
class Job:
    """Trains with `settings`, from the checkpoint of `writer` if it has one, and passes each row to `callback`."""

    settings: Settings
    writer: DirectoryRunWriter | InMemoryRunWriter
    default_thread_count: int
    """Applies if `settings.threads` is None."""
    quiet: bool = True
    callback: Callable[[Row], Any] | None = None
    interrupt_handler: InterruptHandler = field(default_factory=InterruptHandler)
    policy_state: dict[str, Any] | None = None
    """The snapshot of the trained policy, after `run` has returned."""

    def run(self) -> None:
        """Train to completion. Any exception is recorded in the summary and re-raised."""
        try:
            with convert_system_exit():
                thread_count = self.settings.threads or self.default_thread_count
                trainer = self.settings.resolve_secrets().create_trainer(thread_count)
                with closing(trainer):
                    self.writer.finish_run(self._run_training(trainer))
                    self.policy_state = trainer.create_snapshot() if isinstance(trainer, PolicyTrainer) else None
        except BaseException as error:
            if self.interrupt_handler.is_interrupted or isinstance(error, KeyboardInterrupt | SystemExit):
                self.writer.record_failure(RunStatus.INTERRUPTED, "Interrupted.")
            else:
                self.writer.record_failure(RunStatus.FAILED, format_error(error))
            raise

    def _run_training(self, trainer: TrainerProtocol) -> dict[str, Any]:
        budget, progress_columns = self.settings.get_budget(), _list_progress_columns(self.settings)
        position, seconds = self._restore_state(trainer)
        self.writer.start_run(trainer)
        start_time, checkpoint_seconds, is_stopped = time.monotonic() - seconds, None, False
        with closing(Progress(budget.total, budget.column, position, budget.may_end_early, self.quiet)) as progress:
            while not (is_stopped or trainer.done):
                rows, previous_position = trainer.run_iteration(), position
                seconds, position = time.monotonic() - start_time, rows[-1][budget.column]
                self.writer.log_rows(rows := [row | {"seconds": round(seconds, 3)} for row in rows])
                if self._is_snapshot_due(previous_position, position) and isinstance(trainer, PolicyTrainer):
                    self.writer.save_snapshot(trainer, position)
                is_stopped = any(map(self._run_callback, rows)) if self.callback else False
                is_checkpoint_due = checkpoint_seconds is None or seconds - checkpoint_seconds >= CHECKPOINT_SECONDS
                if trainer.done or is_stopped or is_checkpoint_due:
                    self.writer.save_checkpoint(trainer, position, seconds)
                    checkpoint_seconds = seconds
                progress.show_status(position, _format_metrics(rows[-1], progress_columns))
                if self.interrupt_handler.is_interrupted:
                    raise KeyboardInterrupt
        if isinstance(trainer, PolicyTrainer):
            with closing(EvaluationProgress(self.quiet)) as evaluation_progress:
                trainer.evaluate_policy(evaluation_progress.show_status)
            # The checkpoint must hold the selected policy before the summary describes it.
            self.writer.save_checkpoint(trainer, position, seconds)
        status = RunStatus.FINISHED if trainer.done else RunStatus.STOPPED
        summary = {"status": status, **trainer.compute_results(self.writer), "seconds": round(seconds, 3)}
        return summary | {"status": RunStatus(summary["status"]).value}

    def _restore_state(self, trainer: TrainerProtocol) -> tuple[int, float]:
        """Load the checkpoint or the `init` policy. Return the position reached and the training time in seconds."""
        if checkpoint := self.writer.resumed_checkpoint:
            trainer.load_state_dict(checkpoint["trainer"])
            return checkpoint["position"], checkpoint["seconds"]
        if isinstance(self.settings, DeepRlSettings) and self.settings.init:
            assert isinstance(trainer, PolicyTrainer)
            trainer.load_snapshot(read_policy_state(Path(self.settings.init))[1])
        return 0, 0.0

    def _is_snapshot_due(self, previous_position: int, position: int) -> bool:
        interval = self.settings.snapshot_every if isinstance(self.settings, DeepRlSettings) else None
        return interval is not None and position // interval > previous_position // interval

    def _run_callback(self, row: Row) -> bool:
        """Return whether the callback stops the run, by returning a false value other than None."""
        assert self.callback
        result = self.callback(dict(row))
        return result is not None and not result


def _list_progress_columns(settings: Settings) -> set[str]:
    """Return the metrics that the progress line shows, if the trainer logs them."""
    cost_names = settings.limits if isinstance(settings, DeepRlSettings) else ()
    per_constraint = {f"{metric}_{name}" for metric in ("cost", "lambda") for name in cost_names if name}
    return {"return", "cost", "lambda", "residual", "error", *per_constraint}


def _format_metrics(row: Row, columns: Collection[str]) -> str:
    values = {column: value for column, value in row.items() if column in columns and isinstance(value, int | float)}
    return ", ".join(f"{column.replace('lambda', 'λ')} {value:.4g}" for column, value in values.items())
