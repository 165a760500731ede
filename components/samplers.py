"""Integrators that carry noise at t = 1 to data at t = 0."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

import cafm
from cafm.contracts.sampling import VelocityField


@cafm.register("sampler")
@dataclass
class Euler:
    """Equal first-order steps."""

    steps: int = 50

    def __call__(self, field: VelocityField, noise: Tensor, draw: Callable[[], Tensor]) -> Tensor:
        x = noise
        for t, later in pairwise(1 - i / self.steps for i in range(self.steps + 1)):
            x = x + (later - t) * field(x, t)
        return x


@cafm.register("sampler")
@dataclass
class Heun:
    """Equal second-order steps. The last is Euler's, so the field is never evaluated at t = 0."""

    steps: int = 50

    def __call__(self, field: VelocityField, noise: Tensor, draw: Callable[[], Tensor]) -> Tensor:
        x = noise
        for t, later in pairwise(1 - i / self.steps for i in range(self.steps + 1)):
            slope = field(x, t)
            if later > 0:
                slope = (slope + field(x + (later - t) * slope, later)) / 2
            x = x + (later - t) * slope
        return x
