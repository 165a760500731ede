"""The progress bar of a run, with a time left that one slow step cannot distort."""

import statistics
import time
from collections import deque

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 30  # of a bar that goes to a file


class StepTimer:
    """Measures the recent seconds per step, as the median over the last few intervals of at least two seconds.

    Compiling, a preview or a stalled download falls into one interval, which the median ignores.
    """

    def __init__(self, now: float) -> None:
        self.intervals: deque[float] = deque(maxlen=7)
        self.began, self.steps = now, 0

    def advance(self, now: float) -> float:
        """Count one step that ended at `now`, and return the seconds per step."""
        self.steps += 1
        current = (now - self.began) / self.steps
        if now - self.began >= 2:
            self.intervals.append(current)
            self.began, self.steps = now, 0
        return statistics.median_low(self.intervals) if self.intervals else current


class ProgressBar:
    """Shows a run's step, time left, speed and losses."""

    def __init__(self, name: str, step: int, steps: int, batch: int) -> None:
        layout = "{desc} {percentage:3.0f}% |{bar}| {n}/{total} [{elapsed}{postfix}]"
        self.bar = tqdm(desc=name, initial=step, total=steps, bar_format=layout, miniters=1)
        if not self.bar.disable and not getattr(self.bar.fp, "isatty", bool)():  # TQDM_DISABLE may be set
            self.bar.mininterval = self.bar.maxinterval = SECONDS_BETWEEN_LINES
        self.steps, self.batch, self.timer = steps, batch, StepTimer(time.perf_counter())
        self.losses: list[str] = []

    def advance(self) -> None:
        """Count one step."""
        seconds = self.timer.advance(time.perf_counter())
        left = tqdm.format_interval(seconds * (self.steps - self.bar.n - 1))
        parts = [f"{left} left", f"{self.batch / seconds:,.1f} samples/s", *self.losses]
        self.bar.set_postfix_str(", ".join(parts), refresh=False)
        self.bar.update()

    def show_losses(self, row: dict[str, float]) -> None:
        """Show the players' losses from a row of the log, from the next step on."""
        names = sorted(name for name in row if name.endswith("/loss"))
        self.losses = [f"{name[0].upper()} {row[name]:.3f}" for name in names]

    def close(self) -> None:
        """Finish the bar's line."""
        self.bar.close()
