"""The network's edge: whatever a network predicts, a generator returns a velocity."""

from typing import get_args

from tensordict import TensorDict
from torch import Tensor, nn

from cafm.contracts.flow import Interpolant, Prediction
from cafm.errors import UsageError, require

FLOOR = 0.05  # JiT's bound on the divisor that turns a prediction into a velocity


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """(B,) → (B, 1, ...), to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def interpolate(interpolant: Interpolant, x: Tensor, noise: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """x_t and its conditional velocity (Eqs. 1 and 2)."""
    alpha, sigma, d_alpha, d_sigma = interpolant(per_sample(t, x))
    return alpha * x + sigma * noise, d_alpha * x + d_sigma * noise


def one_each(values: Tensor, like: Tensor) -> Tensor:
    """A discriminator's output, which must be one number for each sample of `like`, in its type."""
    if values.shape != like.shape[:1]:
        raise UsageError(f"A discriminator must return the shape ({len(like)},), not {tuple(values.shape)}.")
    return values.to(like.dtype)


class Generator(nn.Module):
    """u = G(x_t, t, condition), an estimate of dx/dt."""

    def __init__(self, network: nn.Module, interpolant: Interpolant) -> None:
        super().__init__()
        self.network = network
        self.interpolant = interpolant
        self.prediction = getattr(network, "prediction", "velocity")
        require(
            self.prediction in get_args(Prediction),
            f"{type(network).__name__}.prediction must be one of {get_args(Prediction)}.",
        )

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict, *target: Tensor) -> Tensor:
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
        if self.prediction == "data":
            return (d_sigma * x - determinant * output) / sigma.clamp(min=FLOOR)
        return (d_alpha * x + determinant * output) / alpha.clamp(min=FLOOR)

    def attainable(self, velocity: Tensor, t: Tensor) -> Tensor:
        """What `forward` gives for a perfect prediction: less than `velocity` where the floor acts."""
        if self.prediction == "velocity":
            return velocity
        alpha, sigma, _, _ = self.interpolant(per_sample(t, velocity))
        return velocity * ((sigma if self.prediction == "data" else alpha) / FLOOR).clamp(max=1)
