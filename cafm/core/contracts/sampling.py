"""Turning noise into samples."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from torch import Tensor

from cafm.core.contracts.flow import Interpolant


class VelocityField(Protocol):
    """What a sampler integrates: a generator with its condition and its guidance fixed."""

    @property
    def interpolant(self) -> Interpolant:
        """The path that the generator was trained on."""

    def __call__(self, x: Tensor, t: float, target: float | None = None) -> Tensor:
        """Return dx/dt at x (B, ...) and the time t. A discrete generator also needs the `target` of its jump."""


@runtime_checkable
class Sampler(Protocol):
    """Turns noise into samples by integrating a velocity field from t = 1 to t = 0."""

    def __call__(self, field: VelocityField, noise: Tensor, draw: Callable[[], Tensor]) -> Tensor:
        """Return the samples (B, ...) that `noise` (B, ...) leads to.

        `draw()` gives fresh standard normal noise of that shape. A stochastic sampler must use no other.
        """
