"""Adversarial flow models in discrete time (Section 2.2), and their sampler."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn

import cafm
from cafm.components.objectives.adversarial import Adversarial
from cafm.core.contracts.sampling import VelocityField
from cafm.core.contracts.training import (
    DISCRIMINATOR,
    GENERATOR,
    Batch,
    Contest,
    Contrastive,
    Losses,
    NetworkBuilder,
    Regularizer,
)
from cafm.core.generator import interpolate, per_sample
from cafm.utils.errors import require

SHORTEST_SPAN = 0.001


@cafm.register("objective")
class AFM(Adversarial, nn.Module):
    """G jumps from x_s to a time t < s, and D tells the result from data noised to t (Eqs. 14 and 15).

    `normalize` divides the adversarial gradient that reaches G by its running size.
    """

    discrete = True

    def __init__(
        self, contrastive: Contrastive, regularizers: Sequence[Regularizer] = (), normalize: bool = True
    ) -> None:
        nn.Module.__init__(self)
        Adversarial.__init__(self, contrastive, regularizers)
        self.normalizer = GradientNormalizer() if normalize else None

    def models(self, build: NetworkBuilder) -> dict[str, nn.Module]:
        players = {GENERATOR: build.generator(target_time=True), DISCRIMINATOR: build.discriminator()}
        return players | self.frozen_models(build)

    def forward(self, player: str, models: Mapping[str, Any], batch: Batch, step: int) -> Losses:
        generator, discriminator = models[GENERATOR], models[DISCRIMINATOR]
        s, t, condition = batch.t, batch.target, batch.condition
        assert t is not None
        x_s, _ = interpolate(generator.interpolant, batch.x, batch.noise, s)
        fresh_noise = batch.noise_scale * torch.randn_like(batch.noise)
        real, _ = interpolate(generator.interpolant, batch.x, fresh_noise, t)
        with torch.set_grad_enabled(player == GENERATOR):
            move = per_sample(t - s, x_s) * generator(x_s, s, condition, t)
        fake = x_s + move
        if self.normalizer and fake.requires_grad:
            fake.register_hook(self.normalizer.for_step(step))

        def score(candidates: Tensor) -> Tensor:
            count, first = len(candidates), slice(candidates.shape[1])
            inputs = candidates.flatten(0, 1), t[first].repeat(count), condition[first].repeat(count)
            return discriminator(*inputs).to(t.dtype).view(count, -1)

        candidates = torch.stack([real, fake])
        logits = score(candidates)
        span = (s - t).clamp(min=SHORTEST_SPAN)
        velocity = -move / per_sample(span, move)
        contest = Contest(
            candidates, logits, logits.sum(0), velocity, span, score, x_s, s, condition, None, models
        )
        return self.losses(player, contest, t, step)


class GradientNormalizer(nn.Module):
    """Divides a gradient g by √m + 1e-8, where m is an EMA of numel(g)·Σg² that advances once a step.

    A micro-batch cannot wait for the later ones, so its own value stands in for the current step's mean.
    """

    mean: Tensor
    pending: Tensor  # the sum and count of the latest step's values, over all ranks

    def __init__(self, decay: float = 0.9) -> None:
        super().__init__()
        self.decay = decay
        self.step: int | None = None
        self.register_buffer("mean", torch.zeros(1))
        self.register_buffer("pending", torch.zeros(2))

    def for_step(self, step: int) -> Callable[[Tensor], Tensor]:
        """Advance the EMA if `step` is a new one, and return the hook that normalizes a gradient."""
        if step != self.step:
            total, count = self.pending
            self.mean.lerp_(torch.where(count > 0, total / count, self.mean), 1 - self.decay)
            self.pending.zero_()
            self.step = step
        return self

    def forward(self, gradient: Tensor) -> Tensor:
        size = gradient.numel() * gradient.square().sum()
        share = torch.where(size.isfinite(), torch.stack([size, torch.ones_like(size)]), 0)
        if distributed.is_initialized():
            distributed.all_reduce(share)
        self.pending += share
        return gradient / (self.mean.lerp(size, 1 - self.decay).sqrt() + 1e-8)


@cafm.register("sampler")
@dataclass
class Jumps:
    """AFM's sampler: `steps` equal jumps, each told where it ends."""

    steps: int = 1

    discrete = True

    def __post_init__(self) -> None:
        require(self.steps >= 1, "Jumps.steps must be at least 1.")

    def __call__(self, field: VelocityField, noise: Tensor, draw: Callable[[], Tensor]) -> Tensor:
        x = noise
        for remaining in range(self.steps, 0, -1):
            x = x - field(x, remaining / self.steps, (remaining - 1) / self.steps) / self.steps
        return x
