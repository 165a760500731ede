"""Schedules, which decide the player that each step updates."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import cafm
from cafm.core.contracts.training import ADVANTAGE, DISCRIMINATOR, GENERATOR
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


@cafm.register("schedule")
class Gated:
    """`ratio` steps of D before each step of G, but G waits whenever D does not clearly beat guessing.

    D is judged by its last `window` advantages, each measured on a batch before D trains on it. The warm-up ends when
    they are clearly above `advantage`, and have stopped rising fast.

    warmup: the least number of steps of the warm-up.
    """

    STANDARD_ERRORS = 4  # by which the mean advantage must exceed `advantage`
    FAST_RISE = 1.25  # the newer half of the window, as a multiple of the older half

    def __init__(self, ratio: int = 4, advantage: float = 0.01, window: int = 100, warmup: int = 0) -> None:
        require(ratio >= 1 and window >= 2, "Gated needs ratio ≥ 1 and window ≥ 2.")
        require(warmup >= 0, "Gated.warmup (WARMUP) cannot be negative.")
        self.ratio, self.advantage, self.window, self.warmup = ratio, advantage, window, warmup
        self.advantages: deque[float] = deque(maxlen=window)
        self.is_warm = False
        self.waited = 0  # D's steps since G's last

    def __call__(self, step: int) -> str:
        if self.waited < self.ratio or step < self.warmup or not self._beats_guessing():
            return DISCRIMINATOR
        return GENERATOR if self.is_warm or not self._is_rising_fast() else DISCRIMINATOR

    def observe(self, step: int, player: str, statistics: Mapping[str, float]) -> None:
        self.is_warm |= player == GENERATOR
        self.waited = 0 if player == GENERATOR else self.waited + 1
        if player == DISCRIMINATOR and math.isfinite(advantage := statistics.get(ADVANTAGE, math.nan)):
            self.advantages.append(advantage)

    def state_dict(self) -> dict[str, Any]:
        return {"advantages": list(self.advantages), "is_warm": self.is_warm, "waited": self.waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.advantages = deque(state["advantages"], maxlen=self.window)
        self.is_warm, self.waited = state["is_warm"], state["waited"]

    def _beats_guessing(self) -> bool:
        if (count := len(self.advantages)) < self.window:
            return False
        mean = sum(self.advantages) / count
        variance = sum((value - mean) ** 2 for value in self.advantages) / (count - 1)
        return mean - self.STANDARD_ERRORS * math.sqrt(variance / count) > self.advantage

    def _is_rising_fast(self) -> bool:
        values, half = list(self.advantages), self.window // 2
        return sum(values[-half:]) > self.FAST_RISE * sum(values[:half])
