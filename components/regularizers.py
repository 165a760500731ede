"""Terms beside the adversarial loss. All but the anchor serve CAFM and AFM alike."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

import cafm
from cafm.core.contracts.training import DISCRIMINATOR, GENERATOR, Contest, Curve
from cafm.core.generator import per_sample
from cafm.utils.errors import UsageError, require


@cafm.register("regularizer")
@dataclass
class Centering:
    """Keeps D's value near zero, which the adversarial loss leaves free to drift (Eqs. 13 and 23)."""

    weight: float | Curve = 0.001

    player = DISCRIMINATOR

    def __call__(self, contest: Contest) -> Tensor:
        return contest.potential.square().mean()


@cafm.register("regularizer")
@dataclass
class OptimalTransport:
    """Prefers short moves: mean(u²) (Eq. 24), or for a discrete step mean((x̃ − x_s)²) / Δ (Eq. 10)."""

    weight: float | Curve = 0.0

    player = GENERATOR

    def __call__(self, contest: Contest) -> Tensor:
        return (contest.span * contest.velocity.square().flatten(1).mean(1)).mean()


@cafm.register("regularizer")
@dataclass
class FMAnchor:
    """Keeps flow matching's loss, mean((u − v)²), beside the adversarial one, so that G cannot drift far.

    Each sample's loss is multiplied by t to the `power`. Above 0, it holds coarse structure and frees fine detail.
    """

    weight: float | Curve = 4.0
    power: float = 0.0

    player = GENERATOR

    def __call__(self, contest: Contest) -> Tensor:
        if contest.target is None:
            raise UsageError("FMAnchor needs velocities in continuous time, as CAFM has. AFM's are of jumps.")
        errors = (contest.velocity - contest.target).square()
        return (errors * per_sample(contest.t, errors) ** self.power if self.power else errors).mean()


@cafm.register("regularizer")
@dataclass
class R1:
    """Δ·‖∇ logit‖² at real candidates (Eq. 11), by a finite difference on a `share` of the batch."""

    weight: float | Curve = 0.25
    epsilon: float = 0.01
    share: float = 0.25

    player = DISCRIMINATOR
    candidate = 0

    def __post_init__(self) -> None:
        require(self.epsilon > 0 and 0 < self.share <= 1, "R1 and R2 need epsilon > 0 and 0 < share ≤ 1.")

    def __call__(self, contest: Contest) -> Tensor:
        count = math.ceil(self.share * contest.logits.shape[1])
        candidates = contest.candidates[self.candidate, :count]
        nudged = contest.rescore((candidates + self.epsilon * torch.randn_like(candidates))[None])[0]
        slope = (nudged - contest.logits[self.candidate, :count]) / self.epsilon
        return (contest.span[:count] * slope.square()).mean()


@cafm.register("regularizer")
class R2(R1):
    """Δ·‖∇ logit‖² at generated candidates (Eq. 12), by a finite difference on a `share` of the batch."""

    candidate = 1
