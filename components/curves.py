"""Numbers that change with the step. Positions count in `unit`s of steps: set `unit = @epoch()` for epochs."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import cafm
from cafm.utils.errors import require


@cafm.register("curve")
@dataclass
class Held:
    """Each value holds from its position until the next: `points` is [(0, value), (position, value), ...]."""

    points: Sequence[tuple[float, float]]
    unit: float = 1

    def __post_init__(self) -> None:
        self.starts = [round(position * self.unit) for position, _ in self.points]
        require(
            self.starts[:1] == [0] and all(a <= b for a, b in pairwise(self.starts)),
            f"Held.points must start at position 0 and go up, unlike {self.points}.",
        )

    def __call__(self, step: int) -> float:
        return self.points[bisect_right(self.starts, step) - 1][1]


@cafm.register("curve")
@dataclass
class Ramp:
    """A straight line from `start` to `end` over `length`, after waiting for `delay`."""

    start: float
    end: float
    length: float
    delay: float = 0
    unit: float = 1

    def __post_init__(self) -> None:
        require(self.length > 0, f"{type(self).__name__}.length must be positive.")

    def __call__(self, step: int) -> float:
        progress = min(max((step / self.unit - self.delay) / self.length, 0), 1)
        return self.start + (self.end - self.start) * self._ease(progress)

    def _ease(self, progress: float) -> float:
        return progress


@cafm.register("curve")
class Cosine(Ramp):
    """Half a cosine wave from `start` to `end` over `length`, after waiting for `delay`."""

    def _ease(self, progress: float) -> float:
        return (1 - math.cos(math.pi * progress)) / 2


@cafm.register("curve")
@dataclass
class ByLora:
    """One constant for runs that train all weights, and another for those with adapters. Set `rank = %LORA`."""

    rank: int | None = None
    full: float = 1e-5
    adapters: float = 1e-4

    def __call__(self, step: int) -> float:
        return self.adapters if self.rank else self.full
