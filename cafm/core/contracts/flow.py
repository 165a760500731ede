"""The path between data and noise, and the networks that work on it."""

from typing import Literal, NamedTuple, Protocol, runtime_checkable

import torch
from tensordict import TensorDict
from torch import Tensor

Prediction = Literal["velocity", "data", "noise", "v"]  # v is a diffusion model's α·z − σ·x
Output = Literal["field", "scalar"]


class Coefficients(NamedTuple):
    """The factors in x_t = α·x + σ·z and in its velocity α′·x + σ′·z (Eqs. 1 and 2). Each has the shape of t."""

    alpha: Tensor
    sigma: Tensor
    d_alpha: Tensor
    d_sigma: Tensor


@runtime_checkable
class Interpolant(Protocol):
    """Defines the path x_t = α(t)·x + σ(t)·z from data x at t = 0 to noise z at t = 1."""

    def __call__(self, t: Tensor) -> Coefficients:
        """Return α, σ and their derivatives α′ and σ′ at times t of any shape."""


@runtime_checkable
class TimeSampler(Protocol):
    """Draws the times at which training samples are noised."""

    def __call__(self, count: int, device: torch.device) -> Tensor | tuple[Tensor, Tensor]:
        """Return times (count,) from 0 to 1.

        For a discrete objective such as AFM, return a pair of those: where each jump starts, and where it ends.
        """


@runtime_checkable
class Network(Protocol):
    """An `nn.Module` that serves as the generator G or the discriminator D.

    Its constructor receives those of `shape`, `classes`, `output` ("field" for G, "scalar" for D) and
    `target_time` that it names.
    """

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict) -> Tensor:
        """Map x (B, ...) at times t (B,) to a prediction of x's shape, or as a discriminator to (B,).

        `condition` comes from the conditioner, for example with "label" (B,). A network built with `target_time`
        gets a fourth argument: the times (B,) at which the jumps end.
        """
