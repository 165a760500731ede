"""Integrators that carry noise at t = 1 to data at t = 0."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

import cafm
from cafm.core.contracts.flow import Interpolant
from cafm.core.contracts.options import InterpolantOptions
from cafm.core.contracts.sampling import Sampler, VelocityField
from cafm.utils.errors import require


@dataclass
class _Solver:
    steps: int = 50
    shift: float = 1.0  # above 1, more of the steps are spent near the noise

    def __post_init__(self) -> None:
        name = type(self).__name__
        require(self.steps >= 1, f"{name}.steps must be at least 1, not {self.steps}.")
        require(0 < self.shift < math.inf, f"{name}.shift must be positive, not {self.shift}.")

    def times(self, interpolant: Interpolant, steps: int, end: float = 0.0) -> list[float]:
        """Return steps + 1 times from 1 down to `end`, or to where the interpolant stops."""
        end = max(end, InterpolantOptions(interpolant).stop)
        even = (1 - i / steps for i in range(steps + 1))
        return [end + (1 - end) * self.shift * u / (1 + (self.shift - 1) * u) for u in even]


@cafm.register("sampler")
class Euler(_Solver):
    """First-order steps."""

    def __call__(self, field: VelocityField, noise: Tensor, draw: Callable[[], Tensor]) -> Tensor:
        x = noise
        for t, t_next in pairwise(self.times(field.interpolant, self.steps)):
            x = x.add(field(x, t), alpha=t_next - t)
        return x


@cafm.register("sampler")
class Heun(_Solver):
    """Second-order steps. The last is Euler's, so the field is never evaluated at t = 0."""

    def __call__(self, field: VelocityField, noise: Tensor, draw: Callable[[], Tensor]) -> Tensor:
        x, times = noise, self.times(field.interpolant, self.steps)
        for t, t_next in pairwise(times):
            slope = field(x, t)
            if t_next > times[-1]:
                slope = slope.lerp(field(x.add(slope, alpha=t_next - t), t_next), 0.5)
            x = x.add(slope, alpha=t_next - t)
        return x


@cafm.register("sampler")
@dataclass
class EulerMaruyama(_Solver):
    """SiT's stochastic sampler, with one evaluation of the field for each step.

    The diffusion coefficient is `strength` times the form `diffusion`. The last step, from `last_time` to 0,
    adds no noise: it follows the SDE's drift ("mean") or the ODE ("euler"), or denoises ("tweedie").
    """

    steps: int = 250
    diffusion: Literal["sigma", "constant", "linear", "sbdm", "decreasing", "increasing-decreasing"] = "sigma"
    strength: float = 1.0
    last_step: Literal["mean", "euler", "tweedie", "none"] = "mean"
    last_time: float = 0.04

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps >= 2, f"EulerMaruyama.steps must be at least 2, not {self.steps}.")
        require(self.strength >= 0, f"EulerMaruyama.strength must be 0 or more, not {self.strength}.")
        require(0 < self.last_time < 1, f"EulerMaruyama.last_time must lie in (0, 1), not {self.last_time}.")

    def __call__(self, field: VelocityField, noise: Tensor, draw: Callable[[], Tensor]) -> Tensor:
        path, x = field.interpolant, noise
        times = self.times(path, self.steps - 1, 0.0 if self.last_step == "none" else self.last_time)
        for t, t_next in pairwise(times):
            h, g = t - t_next, self._coefficient(path, t)
            x = _drift_step(field, x, t, h, g).add(draw(), alpha=math.sqrt(2 * g * h))
        t = times[-1]
        if self.last_step == "tweedie":
            alpha, sigma, _, _ = _coefficients_at(path, t)
            return (x + sigma**2 * _score(path, x, field(x, t), t)) / alpha
        if self.last_step == "none":
            return x
        return _drift_step(field, x, t, t, self._coefficient(path, t) if self.last_step == "mean" else 0.0)

    def _coefficient(self, path: Interpolant, t: float) -> float:
        alpha, sigma, d_alpha, d_sigma = _coefficients_at(path, t)
        if self.diffusion == "decreasing":
            return (1 - self.strength * math.cos(math.pi * t)) ** 2 / 4
        if self.diffusion == "sbdm":
            require(alpha > 1e-6, 'The diffusion "sbdm" is infinite at t = 1 on this path. Use "sigma".')
            return self.strength * (sigma * d_sigma - sigma**2 * d_alpha / alpha)
        forms = {
            "sigma": sigma,
            "constant": 1,
            "linear": t,
            "increasing-decreasing": math.sin(math.pi * t) ** 2,
        }
        return self.strength * forms[self.diffusion]


@cafm.register("sampler")
@dataclass
class Stretched:
    """A control: the samples of another sampler, by default Heun, with their contrast raised by `factor`."""

    factor: float = 1.0
    sampler: Sampler | None = None

    def __call__(self, field: VelocityField, noise: Tensor, draw: Callable[[], Tensor]) -> Tensor:
        return self.factor * (self.sampler or Heun())(field, noise, draw)


def _drift_step(field: VelocityField, x: Tensor, t: float, h: float, g: float) -> Tensor:
    """Go back from t by h along the SDE's drift, with the diffusion coefficient g."""
    velocity = field(x, t)
    return x + h * (g * _score(field.interpolant, x, velocity, t) - velocity)


def _score(path: Interpolant, x: Tensor, velocity: Tensor, t: float) -> Tensor:
    """Compute the score ∇ log p_t(x) from the marginal velocity."""
    alpha, sigma, d_alpha, d_sigma = _coefficients_at(path, t)
    return (d_alpha * x - alpha * velocity) / (sigma * (alpha * d_sigma - d_alpha * sigma))


def _coefficients_at(path: Interpolant, t: float) -> list[float]:
    return [float(value) for value in path(torch.tensor(t, dtype=torch.float64))]
