"""Components with state, frozen models and other optimizers, as a user would write them."""

from collections import deque

import torch
from torch import nn

import cafm
from cafm.contracts.training import Losses, Verdict


@cafm.register("optimizer")
class AnyTorch:
    def __init__(self, name: str = "Adam"):
        self.name = name

    def __call__(self, parameters):
        first, *rest = parameters.values()
        return getattr(torch.optim, self.name)([{"params": [first], "lr_scale": 0.5}, {"params": rest}])


@cafm.register("regularizer")
class Recent:
    """Pulls G's mean velocity towards those of this rank's last batches, and records what it observes."""

    player, weight, per_rank = "generator", 1.0, True

    def __init__(self):
        self.means, self.seen = deque(maxlen=2), []

    def __call__(self, contest):
        self.means.append(contest.velocity.mean(0).detach())
        return (contest.velocity.mean(0) - self.means[0]).square().mean()

    def observe(self, step, player, statistics):
        self.seen.append((step, player, statistics["loss"]))

    def state_dict(self):
        return {"means": self.means, "seen": self.seen}

    def load_state_dict(self, state):
        self.means, self.seen = state["means"], state["seen"]


@cafm.register("formulation")
class OnBackbone(nn.Module):
    """D is a trained scale on a frozen network's output."""

    def __init__(self, build):
        super().__init__()
        self.backbone = build.backbone()
        self.scale = nn.Parameter(torch.ones(build.shape[0]))

    def forward(self, x, t, condition, velocities):
        slope = self.backbone(x, t, condition) * self.scale
        return Verdict((slope * velocities).sum(2), slope.sum(1))


@cafm.register("objective")
class Distill:
    def __init__(self, declared: bool = True):
        self.declared = declared

    def models(self, build):
        generator = build.generator()
        if self.declared:
            return {"generator": generator, "teacher": build.teacher()}
        self.kept = build.generator().requires_grad_(False)  # the only way in cafm 0.1.0
        return {"generator": generator}

    def __call__(self, player, models, batch, step):
        teacher = models["teacher"] if self.declared else self.kept
        inputs = batch.noise, batch.t, batch.condition
        wanted = teacher(*inputs)
        error = models["generator"](*inputs) - 1.1 * wanted
        return Losses({"distill": error.square().mean()}, {"teacher": wanted.square().mean()})
