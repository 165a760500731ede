"""The distributions from which training times are drawn."""

from dataclasses import dataclass

import torch
from torch import Tensor

import cafm
from cafm.utils.errors import require


@cafm.register("time_sampler")
@dataclass
class Uniform:
    """t ~ U(low, high)."""

    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        require(0 <= self.low < self.high <= 1, "Uniform needs 0 ≤ low < high ≤ 1.")

    def __call__(self, count: int, device: torch.device) -> Tensor:
        return torch.empty(count, device=device).uniform_(self.low, self.high)


@cafm.register("time_sampler")
@dataclass
class LogitNormal:
    """t = sigmoid(N(mean, deviation²)). A positive mean favours noisy samples."""

    mean: float = 0.0
    deviation: float = 1.0

    def __post_init__(self) -> None:
        require(self.deviation > 0, "LogitNormal.deviation must be positive.")

    def __call__(self, count: int, device: torch.device) -> Tensor:
        return torch.empty(count, device=device).normal_(self.mean, self.deviation).sigmoid()


@cafm.register("time_sampler")
@dataclass
class Shifted:
    """t = k·u / (1 + (k − 1)·u) for uniform u. A shift k above 1 favours noisy samples."""

    shift: float = 3.0

    def __post_init__(self) -> None:
        require(self.shift > 0, "Shifted.shift must be positive.")

    def __call__(self, count: int, device: torch.device) -> Tensor:
        u = torch.rand(count, device=device)
        return self.shift * u / (1 + (self.shift - 1) * u)


@cafm.register("time_sampler")
@dataclass
class FixedSteps:
    """For AFM: one of the `steps` equal steps from t = 1 to 0, as (start, end)."""

    steps: int = 1

    def __post_init__(self) -> None:
        require(self.steps >= 1, "FixedSteps.steps must be at least 1.")

    def __call__(self, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        index = torch.randint(self.steps, (count,), device=device)
        return (index + 1) / self.steps, index / self.steps


@cafm.register("time_sampler")
class AnyStep:
    """For AFM: a start s ~ U(0, 1) and an end ~ U(0, s)."""

    def __call__(self, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        start, share = torch.rand(2, count, device=device)
        return start, start * share
