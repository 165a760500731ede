"""Wraps a network so that it returns a velocity, whatever it predicts."""

from functools import cached_property
from typing import get_args

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from cafm.core.contracts.flow import Interpolant, Prediction
from cafm.core.contracts.options import NetworkOptions
from cafm.utils.errors import UsageError, require

# A predicted sample is divided by σ to give a velocity, and predicted noise by α. Both can reach 0.
FLOOR = 0.05  # the usual lower bound on that divisor
SINGULAR = 1e-6  # a divisor below this counts as 0
MARGIN = 0.005  # how far inside the path the velocity is then taken


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Reshape (B,) to (B, 1, ...), so that it broadcasts against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def interpolate(interpolant: Interpolant, x: Tensor, noise: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """Return x_t and its conditional velocity (Eqs. 1 and 2), for x and noise (B, ...) and t (B,)."""
    alpha, sigma, d_alpha, d_sigma = interpolant(per_sample(t, x))
    return alpha * x + sigma * noise, d_alpha * x + d_sigma * noise


class Generator(nn.Module):
    """u = G(x_t, t, condition), an estimate of dx/dt.

    A perfect prediction of any kind gives the true velocity, unless a network that predicts the data
    declares a `floor`. It is then divided by at least that, and slows down where σ is smaller.
    """

    def __init__(self, network: nn.Module, interpolant: Interpolant) -> None:
        super().__init__()
        self.network = network
        self.interpolant = interpolant
        self.prediction = NetworkOptions(network).prediction
        require(
            self.prediction in get_args(Prediction),
            f"{type(network).__name__}.prediction must be one of {get_args(Prediction)}.",
        )
        self._divides = self.prediction in ("data", "noise")
        self.floor = NetworkOptions(network).floor if self.prediction == "data" else 0.0

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict, *target: Tensor) -> Tensor:
        """Return the velocity at x (B, ...) and t (B,). A discrete generator also takes its `target` (B,)."""
        # A jump to a target time has no true velocity: the network learns whatever this conversion needs.
        floor = self.floor or (FLOOR if target else 0.0)
        if self._divides and not floor:
            # At the path's end, the prediction says nothing about the velocity.
            t = torch.where(self._divisor(t) < SINGULAR, t.clamp(MARGIN, 1 - MARGIN), t)
        output = self.network(x, t, condition, *target).to(x.dtype)
        if output.shape != x.shape:  # it would broadcast, and train on nonsense
            raise UsageError(
                f"{type(self.network).__name__} returns the shape {tuple(output.shape)} as a generator, "
                f"but must return that of x, {tuple(x.shape)}."
            )
        if self.prediction == "velocity":
            return output
        alpha, sigma, d_alpha, d_sigma = self.interpolant(per_sample(t, x))
        determinant = alpha * d_sigma - d_alpha * sigma
        if self.prediction == "v":
            return ((alpha * d_alpha + sigma * d_sigma) * x + determinant * output) / (alpha**2 + sigma**2)
        if self.prediction == "data":
            return (d_sigma * x - determinant * output) / sigma.clamp(min=floor)
        return (d_alpha * x + determinant * output) / alpha.clamp(min=floor)

    def damped(self, predicted: Tensor, true: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """Scale G's velocity and the true one down near the end of the path, for a loss to compare them.

        Where the divisor is small, it magnifies the network's error without bound. Both velocities are
        scaled by one factor, so they still agree exactly when the prediction is perfect.
        """
        if not self._divides:
            return predicted, true
        factor = per_sample((self._divisor(t) / (self.floor or FLOOR)).clamp(0, 1), true)
        return (predicted if self.floor else factor * predicted), factor * true

    @cached_property
    def latest_time(self) -> float:
        """The greatest t at which a sampler should ask for the velocity.

        It is below 1 only for predicted noise on a path that ends at α = 0. There the division would magnify
        a real network's error so much that some samples fly off.
        """
        t = torch.linspace(0, 1, 1001, dtype=torch.float64)
        if self.prediction != "noise" or self._divisor(t)[-1] >= SINGULAR:
            return 1.0
        return float(t[self._divisor(t) >= FLOOR].max())

    def _divisor(self, t: Tensor) -> Tensor:
        alpha, sigma, _, _ = self.interpolant(t)
        return sigma if self.prediction == "data" else alpha
