"""Turning noise into samples."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from torch import Tensor

from cafm.core.contracts.flow import Interpolant


class VelocityField(Protocol):
    """A generator with its condition fixed: x (B, ...) at time t → dx/dt.

    A discrete-time generator also takes the time that the step is to reach.
    """

    @property
    def interpolant(self) -> Interpolant: ...

    def __call__(self, x: Tensor, t: float, target: float | None = None) -> Tensor: ...


@runtime_checkable
class Sampler(Protocol):
    """Integrates a field from `noise` at t = 1 to t = 0. `draw()` gives fresh noise of the same shape."""

    def __call__(self, field: VelocityField, noise: Tensor, draw: Callable[[], Tensor]) -> Tensor: ...


KINDS: dict[str, type] = {"sampler": Sampler}
