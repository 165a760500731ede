"""Schedules, which decide the player that each step updates."""

from collections.abc import Sequence

import cafm
from cafm.core.contracts.training import DISCRIMINATOR, GENERATOR
from cafm.utils.errors import require


@cafm.register("schedule")
class GeneratorOnly:
    """Every step updates G."""

    def __call__(self, step: int) -> str:
        return GENERATOR

    def updates(self, steps: int) -> dict[str, int]:
        return {GENERATOR: steps}


@cafm.register("schedule")
class Alternating:
    """D alone for `warmup` steps, then `ratio` steps of D (the paper's N) before each step of G.

    `changes` is [(position, new ratio), ...], in `unit`s of steps: set `unit = @epoch()` for epochs.
    """

    def __init__(
        self, ratio: int = 16, warmup: int = 0, changes: Sequence[tuple[float, int]] = (), unit: float = 1
    ) -> None:
        later = sorted((max(round(position * unit), warmup), ratio) for position, ratio in changes)
        self.warmup, self.phases = warmup, [(warmup, ratio), *later]
        require(warmup >= 0, "Alternating.warmup (WARMUP) cannot be negative.")
        require(all(ratio >= 1 for _, ratio in self.phases), "Alternating's ratios must be at least 1.")

    def __call__(self, step: int) -> str:
        for start, ratio in reversed(self.phases):
            if step >= start:
                return GENERATOR if (step - start) % (ratio + 1) == ratio else DISCRIMINATOR
        return DISCRIMINATOR

    def updates(self, steps: int) -> dict[str, int]:
        ends = [*(start for start, _ in self.phases[1:]), steps]
        generator = sum(
            max(0, min(end, steps) - start) // (ratio + 1)
            for (start, ratio), end in zip(self.phases, ends, strict=True)
        )
        return {GENERATOR: generator, DISCRIMINATOR: steps - generator}
