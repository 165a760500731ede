"""Components that hold modules, as a user would write them."""

import torch
from torch import nn

import cafm
from cafm.components.formulations import JVP
from cafm.components.objectives.cafm import CAFM


@cafm.register("regularizer")
class Projected(nn.Module):
    player, weight = "generator", 1.0

    def __init__(self, frozen: bool = False):
        super().__init__()
        self.head = nn.Linear(2, 3).requires_grad_(not frozen)

    def forward(self, contest):
        return self.head(contest.velocity.flatten(1)[:, :2]).square().mean()


@cafm.register("regularizer")
class Listed:
    player, weight = "generator", 1.0

    def __init__(self):
        self.heads = [nn.Linear(2, 3)]

    def __call__(self, contest):
        return self.heads[0](contest.velocity).square().mean()


@cafm.register("objective")
class CountingCAFM(CAFM, nn.Module):
    """Its loss depends on a buffer."""

    def __init__(self):
        nn.Module.__init__(self)
        CAFM.__init__(self, JVP, cafm.make("LeastSquares"))
        self.register_buffer("calls", torch.zeros(()))

    def judge(self, *arguments):
        losses = super().judge(*arguments)
        losses.terms["adversarial"] = losses.terms["adversarial"] * float(self.calls.add_(1))
        return losses
