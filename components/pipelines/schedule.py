"""A diffusion model's noise schedule as a path in continuous time."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

import cafm
from cafm.core.contracts.flow import Coefficients
from cafm.utils.errors import import_extra, require


@cafm.register("interpolant")
class NoiseSchedule:
    """A smooth path through the N noise levels of a diffusion model. The parameters are those of diffusers.

    Level i lies at t = (i + 1) / N, and clean data at t = 0. With α = cos φ and σ = sin φ, the angle φ is
    a monotone cubic between the levels, so the velocity is finite and continuous everywhere.
    """

    def __init__(
        self,
        num_train_timesteps: int = 1000,
        beta_start: float = 0.0001,
        beta_end: float = 0.02,
        beta_schedule: Literal["linear", "scaled_linear", "squaredcos_cap_v2"] = "linear",
        trained_betas: Sequence[float] | None = None,
        rescale_betas_zero_snr: bool = False,
    ) -> None:
        self.config: dict[str, Any] = {
            "num_train_timesteps": num_train_timesteps,
            "beta_start": beta_start,
            "beta_end": beta_end,
            "beta_schedule": beta_schedule,
            "trained_betas": trained_betas,
            "rescale_betas_zero_snr": rescale_betas_zero_snr,
        }
        self.levels = num_train_timesteps
        require(self.levels >= 2, "NoiseSchedule needs at least two levels.")
        signal = import_extra("diffusers", "latents").DDIMScheduler(**self.config).alphas_cumprod.double()
        angles = functional.pad(torch.atan2((1 - signal).sqrt(), signal.sqrt()), (1, 0))
        rises = angles.diff()
        require(
            len(rises) == self.levels and (rises > 0).all(),
            "NoiseSchedule needs one β between 0 and 1 for each level.",
        )
        # Harmonic means of the neighbouring slopes keep the cubic monotone (Fritsch and Butland, 1984).
        slopes = torch.cat([rises[:1], 2 / (1 / rises[:-1] + 1 / rises[1:]), rises[-1:]])
        left, right = slopes[:-1], slopes[1:]
        self._cubics = torch.stack(
            [angles[:-1], left, 3 * rises - 2 * left - right, left + right - 2 * rises], dim=1
        )

    def __call__(self, t: Tensor) -> Coefficients:
        position = t.double() * self.levels  # near π/2, float32 would leave α with few digits
        index = position.detach().floor().clamp(0, self.levels - 1)
        a, b, c, d = functional.embedding(index.long(), self._cubics.to(t.device, non_blocking=True)).unbind(
            -1
        )
        s = position - index
        angle, speed = a + s * (b + s * (c + s * d)), (b + s * (2 * c + s * 3 * d)) * self.levels
        alpha, sigma = angle.cos(), angle.sin()
        return Coefficients(*(value.to(t.dtype) for value in (alpha, sigma, -speed * sigma, speed * alpha)))


def level_at(t: Tensor, levels: int) -> Tensor:
    """Return the timestep that a diffusion model with that many levels expects at time t."""
    return t * levels - 1
