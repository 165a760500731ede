"""Components with state, frozen models and other optimizers, as a user would write them."""

from collections import deque

import torch
from torch import nn

import cafm
from cafm.contracts.training import Losses, Verdict


class Unusual(torch.optim.Optimizer):
    """Keeps state in every place that published optimizers do, and allocates some of it late."""

    def __init__(self, groups):
        super().__init__([group | {"history": []} for group in groups], {"lr": 1e-3})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        self.state["k"] = self.state.get("k", torch.zeros(1)) + 1
        for group in self.param_groups:
            group["history"].append(self.calls)
            for weight in group["params"]:
                weight -= (
                    group["lr"]
                    * weight.grad.sign()
                    / (self.calls + self.state["k"][0] + sum(group["history"]))
                )
                if self.calls % 2 == 0:
                    weight.copy_(self.state[weight].setdefault("slow", weight.clone()).lerp_(weight, 0.5))

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state.pop("calls")
        super().load_state_dict(state)


@cafm.register("curve")
class Decaying:
    """A rate that falls with each update of G. Its state begins as one of its settings."""

    def __init__(self, start: float = 1e-3):
        self.rate, self.steps = start, 0

    def __call__(self, step):
        return self.rate * (1 + self.steps / 100)

    def observe(self, step, player, statistics):
        self.steps += 1
        self.rate *= 0.9 if player == "generator" else 1

    def state_dict(self):
        return {"rate": self.rate, "steps": self.steps}

    def load_state_dict(self, state):
        self.rate, self.steps = state["rate"], state["steps"]


@cafm.register("optimizer")
class AnyTorch:
    def __init__(self, name: str = "Adam", options: dict | None = None):
        self.name, self.options = name, options or {}

    def __call__(self, parameters):
        first, *rest = parameters.values()
        cls = Unusual if self.name == "Unusual" else getattr(torch.optim, self.name)
        return cls([{"params": [first], "lr_scale": 0.5}, {"params": rest}], **self.options)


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
