"""Ways for a discriminator to judge a velocity (Appendix D)."""

from typing import Literal

import torch
from tensordict import TensorDict
from torch import Tensor, nn

import cafm
from cafm.core.contracts.training import NetworkBuilder, Verdict
from cafm.derivatives import INTERACTING, dot, forward_mode, has_batch_statistics, reverse_mode
from cafm.utils.errors import UsageError, require


@cafm.register("formulation")
class JVP(nn.Module):
    """The paper's: the logit is D's derivative along the velocity, ⟨∇ₓD, w⟩ + ∂D/∂t.

    Both modes give the same numbers. Reverse mode is faster; forward mode is the paper's Algorithm 1, and
    also suits a D whose samples interact.
    """

    def __init__(self, build: NetworkBuilder, mode: Literal["reverse", "forward"] = "reverse") -> None:
        super().__init__()
        self.network = build.discriminator()
        self.mode = mode
        norms = list(filter(has_batch_statistics, self.network.modules()))
        require(mode == "forward" or not norms, f"{INTERACTING} It has a BatchNorm that is not frozen.")
        for norm in norms:  # forward mode cannot update statistics, and a norm in training never reads them
            torch.func.replace_all_batch_norm_modules_(norm)
        self.is_first_call = True

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict, velocities: Tensor) -> Verdict:
        if self.mode == "forward":
            logits, potential = forward_mode(self.network, x, t, condition, velocities)
        else:
            logits, potential = reverse_mode(self.network, x, t, condition, velocities, self.is_first_call)
            self.is_first_call = False
        potential = _as_scalars(potential, x)
        # No derivative depends on D's last bias, and DDP waits for a gradient of every parameter.
        return Verdict(logits.to(x.dtype) + 0 * potential, potential)


def _as_scalars(output: Tensor, x: Tensor) -> Tensor:
    """Require D's output to be one number for each sample of x, and give it x's type."""
    if output.shape != x.shape[:1]:
        raise UsageError(f"A discriminator must return the shape ({len(x)},), not {tuple(output.shape)}.")
    return output.to(x.dtype)


@cafm.register("formulation")
class Separate(nn.Module):
    """Two networks in place of D's two derivatives: ⟨A(x, t), w⟩ + B(x, t). Poor in high dimensions."""

    def __init__(self, build: NetworkBuilder) -> None:
        super().__init__()
        self.slope = build.discriminator(output="field")
        self.offset = build.discriminator()

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict, velocities: Tensor) -> Verdict:
        offset = _as_scalars(self.offset(x, t, condition), x)
        return Verdict(dot(self.slope(x, t, condition), velocities) + offset, offset)


@cafm.register("formulation")
class Naive(nn.Module):
    """The velocity is a second input: D(x, t, w). Not linear in w, so G chases conditional velocities."""

    def __init__(self, build: NetworkBuilder) -> None:
        super().__init__()
        channels, *rest = build.shape
        self.network = build.discriminator(shape=(2 * channels, *rest))

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict, velocities: Tensor) -> Verdict:
        count = len(velocities)
        inputs = torch.cat([x.expand_as(velocities), velocities], dim=2).flatten(0, 1)
        logits = self.network(inputs, t.repeat(count), condition.repeat(count)).to(x.dtype).view(count, -1)
        return Verdict(logits, logits.mean(0))
