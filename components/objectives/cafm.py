"""Continuous adversarial flow models."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import cafm
from cafm.components.objectives.adversarial import Adversarial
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
from cafm.core.generator import interpolate
from cafm.core.registry import supply


class Candidates(NamedTuple):
    """The two velocities that D compares, with the place where it does so."""

    x_t: Tensor  # (B, ...)
    t: Tensor  # (B,)
    condition: TensorDict
    real: Tensor  # (B, ...): v
    fake: Tensor  # (B, ...): u
    target: Tensor  # (B, ...): what flow matching would compare u with


@cafm.register("objective")
class CAFM(Adversarial):
    """D tells the conditional velocity v from G's velocity u at the same x_t (Eqs. 25 and 26).

    Near the end of the path, a predicted sample or noise gives a damped u, and v is damped to match.
    `damp_real=False` leaves v alone, as the paper does for JiT. D can then tell even a perfect G from the data.
    """

    added: ClassVar = {"damp_real": False}

    def __init__(
        self,
        formulation: Callable[..., nn.Module],
        contrastive: Contrastive,
        regularizers: Sequence[Regularizer] = (),
        damp_real: bool = True,
    ) -> None:
        super().__init__(contrastive, regularizers)
        self.formulation, self.damp_real = formulation, damp_real

    def models(self, build: NetworkBuilder) -> dict[str, nn.Module]:
        players = {GENERATOR: build.generator(), DISCRIMINATOR: supply(self.formulation, build=build)}
        return players | self.frozen_models(build)

    def __call__(self, player: str, models: Mapping[str, Any], batch: Batch, step: int) -> Losses:
        return self.judge(player, models, self.propose(player, models, batch), step)

    def propose(self, player: str, models: Mapping[str, Any], batch: Batch) -> Candidates:
        """Run G on a batch. Only on G's own step does its velocity have a gradient."""
        generator, t = models[GENERATOR], batch.t
        x_t, real = interpolate(generator.interpolant, batch.x, batch.noise, t)
        with torch.set_grad_enabled(player == GENERATOR):
            fake, damped = generator.damped(generator(x_t, t, batch.condition), real, t)
        return Candidates(x_t, t, batch.condition, damped if self.damp_real else real, fake, damped)

    def judge(self, player: str, models: Mapping[str, Any], proposed: Candidates, step: int) -> Losses:
        """Run D on both velocities, and return the player's losses."""
        discriminator = models[DISCRIMINATOR]
        x_t, t, condition, real, fake, damped = proposed
        candidates = torch.stack([real, fake])
        logits, potential = discriminator(x_t, t, condition, candidates)

        def rescore(others: Tensor) -> Tensor:
            first = slice(others.shape[1])
            return discriminator(x_t[first], t[first], _part(condition, first), others).logits

        span = torch.ones_like(t)
        contest = Contest(
            candidates, logits, potential, fake, span, rescore, x_t, t, condition, damped, models
        )
        return self.losses(player, contest, t, step)


def _part(condition: Any, samples: slice) -> Any:
    """Select samples of a TensorDict or, in a user's own loop, of any nest of tensors."""
    if isinstance(condition, TensorDict):
        return condition[samples]
    return tree_map_only(Tensor, lambda tensor: tensor[samples], condition)
