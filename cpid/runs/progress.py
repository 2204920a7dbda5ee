"""Shows progress: as a bar if stderr is a terminal, and otherwise as a line every 10 s."""

import math
import sys
import time

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 10.0


class Progress:
    """Counts from `start` to `total`. With `may_end_early`, as under a tolerance, it shows no remaining time."""

    def __init__(
        self, total: float, unit: str, start: float = 0, may_end_early: bool = False, quiet: bool = False
    ) -> None:
        self.total, self.unit, self.start, self.may_end_early = total, unit, start, may_end_early
        self.start_time = time.monotonic()
        self.next_print_time = math.inf if quiet else 0.0
        bar_format = (
            "{desc}, {elapsed} so far" if may_end_early else "{percentage:3.0f}%|{bar}| {desc}, {remaining} left"
        )
        self.bar = tqdm(
            total=total, initial=start, disable=quiet or None, bar_format=bar_format, dynamic_ncols=True, smoothing=0.05
        )

    def show_status(self, completed: float, details: str) -> None:
        """Show that `completed` units are done, followed by the text `details`."""
        text = f"{self.unit} {int(completed):,} of {'at most ' * self.may_end_early}{self.total:,.0f}, {details}"
        if not self.bar.disable:
            self.bar.set_description_str(text, refresh=False)
            self.bar.update(min(completed, self.total) - self.bar.n)
        elif (now := time.monotonic()) >= self.next_print_time and completed > self.start:
            self.next_print_time = now + _SECONDS_BETWEEN_LINES
            remaining_seconds = (now - self.start_time) * max(self.total - completed, 0) / (completed - self.start)
            print(
                text if self.may_end_early else f"{text}, {tqdm.format_interval(remaining_seconds)} left",
                file=sys.stderr,
                flush=True,
            )

    def close(self) -> None:
        self.bar.close()


class EvaluationProgress:
    """Shows the progress of each batch of evaluation episodes in turn, from the first report of it."""

    def __init__(self, quiet: bool = False) -> None:
        self.quiet, self.description = quiet, ""
        self.progress: Progress | None = None

    def show_status(self, description: str, total: int, completed: float) -> None:
        """Show that `completed` of the `total` episodes of the batch `description` are done."""
        previous = self.progress
        if previous is None or description != self.description:
            if completed >= total:  # It was too short to need a display.
                return
            self.close()
            self.progress, self.description = Progress(total, "episodes", completed, quiet=self.quiet), description
            if previous:
                self.progress.next_print_time = previous.next_print_time
        assert self.progress
        self.progress.show_status(completed, description)

    def close(self) -> None:
        if self.progress:
            self.progress.close()
