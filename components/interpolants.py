"""Paths from data (t = 0) to noise (t = 1)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

import cafm
from cafm.core.contracts.flow import Coefficients


@cafm.register("interpolant")
class Linear:
    """The straight path: α = 1 − t, σ = t."""

    def __call__(self, t: Tensor) -> Coefficients:
        one = torch.ones_like(t)
        return Coefficients(1 - t, t, -one, one)


@cafm.register("interpolant")
class GVP:
    """A quarter circle, which preserves variance: α = cos(πt/2), σ = sin(πt/2)."""

    def __call__(self, t: Tensor) -> Coefficients:
        alpha, sigma = torch.cos(math.pi / 2 * t), torch.sin(math.pi / 2 * t)
        return Coefficients(alpha, sigma, -math.pi / 2 * sigma, math.pi / 2 * alpha)


@cafm.register("interpolant")
@dataclass
class VP:
    """The variance-preserving diffusion, with a noise rate β that grows linearly."""

    beta_min: float = 0.1
    beta_max: float = 20.0

    stop = 1e-3  # σ′ is infinite at t = 0, so samplers end here

    def __call__(self, t: Tensor) -> Coefficients:
        t = t.clamp(min=1e-5)
        beta = self.beta_min + (self.beta_max - self.beta_min) * t
        log_alpha = -(self.beta_min + beta) * t / 4
        alpha, sigma = log_alpha.exp(), (-torch.expm1(2 * log_alpha)).sqrt()
        return Coefficients(alpha, sigma, -beta * alpha / 2, beta * alpha**2 / (2 * sigma))
