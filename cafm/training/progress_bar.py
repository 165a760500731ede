"""The progress bar of a run, with a time left that one slow step cannot distort."""

import statistics
import time
from collections import deque

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 30  # of a bar that goes to a file


class Pace:
    """The recent seconds per step: the median over the last few stretches of at least two seconds.

    Compiling, a preview or a stalled download falls into one stretch, which the median ignores.
    """

    def __init__(self, now: float) -> None:
        self.stretches: deque[float] = deque(maxlen=7)
        self.began, self.steps = now, 0

    def advance(self, now: float) -> float:
        """Count one step that ended at `now`, and return the pace."""
        self.steps += 1
        current = (now - self.began) / self.steps
        if now - self.began >= 2:
            self.stretches.append(current)
            self.began, self.steps = now, 0
        return statistics.median_low(self.stretches) if self.stretches else current


class ProgressBar:
    def __init__(self, name: str, step: int, steps: int, batch: int) -> None:
        layout = "{desc} {percentage:3.0f}% |{bar}| {n}/{total} [{elapsed}{postfix}]"
        self.bar = tqdm(desc=name, initial=step, total=steps, bar_format=layout, miniters=1)
        if not getattr(self.bar.fp, "isatty", bool)():
            self.bar.mininterval = self.bar.maxinterval = SECONDS_BETWEEN_LINES
        self.steps, self.batch, self.pace = steps, batch, Pace(time.perf_counter())
        self.losses: list[str] = []

    def advance(self) -> None:
        seconds = self.pace.advance(time.perf_counter())
        left = tqdm.format_interval(seconds * (self.steps - self.bar.n - 1))
        parts = [f"{left} left", f"{self.batch / seconds:,.1f} samples/s", *self.losses]
        self.bar.set_postfix_str(", ".join(parts), refresh=False)
        self.bar.update()

    def show_losses(self, row: dict[str, float]) -> None:
        names = sorted(name for name in row if name.endswith("/loss"))
        self.losses = [f"{name[0].upper()} {row[name]:.3f}" for name in names]

    def close(self) -> None:
        self.bar.close()
