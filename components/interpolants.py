"""Paths from data (t = 0) to noise (t = 1)."""

import torch
from torch import Tensor

import cafm
from cafm.contracts.flow import Coefficients


@cafm.register("interpolant")
class Linear:
    """The straight path: α = 1 − t, σ = t."""

    def __call__(self, t: Tensor) -> Coefficients:
        one = torch.ones_like(t)
        return Coefficients(1 - t, t, -one, one)
