"""Ways for a discriminator to judge a velocity (Appendix D)."""

from typing import Literal

import torch
from tensordict import TensorDict
from torch import Tensor, nn

import cafm
from cafm.contracts.training import NetworkBuilder, Verdict
from cafm.derivatives import dot, forward_mode, reverse_mode
from cafm.errors import require
from cafm.generator import one_each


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
        require(
            mode == "forward" or not any("BatchNorm" in type(m).__name__ for m in self.network.modules()),
            "Reverse mode needs a discriminator that treats samples independently, and this one has "
            "BatchNorm. Use another norm, or set JVP.mode = 'forward'.",
        )
        torch.func.replace_all_batch_norm_modules_(self.network)  # D never uses running statistics

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict, velocities: Tensor) -> Verdict:
        differentiate = reverse_mode if self.mode == "reverse" else forward_mode
        logits, potential = differentiate(self.network, x, t, condition, velocities)
        potential = one_each(potential, x)
        # No derivative depends on D's last bias, and DDP waits for a gradient of every parameter.
        return Verdict(logits.to(x.dtype) + 0 * potential, potential)


@cafm.register("formulation")
class Separate(nn.Module):
    """Two networks in place of D's two derivatives: ⟨A(x, t), w⟩ + B(x, t). Poor in high dimensions."""

    def __init__(self, build: NetworkBuilder) -> None:
        super().__init__()
        self.slope = build.discriminator(output="field")
        self.offset = build.discriminator()

    def forward(self, x: Tensor, t: Tensor, condition: TensorDict, velocities: Tensor) -> Verdict:
        offset = one_each(self.offset(x, t, condition), x)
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
