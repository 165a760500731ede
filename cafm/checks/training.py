"""Checks of objectives and their parts, on a tiny MLP."""

import math
from collections import Counter
from typing import Any

import torch
from tensordict import TensorDict
from torch import nn

from cafm.checks.expect import expect, expect_tensor, relative_error
from cafm.checks.flow import perturbed
from cafm.core.contracts.options import ObjectiveOptions, ScheduleOptions
from cafm.core.contracts.training import DISCRIMINATOR, GENERATOR, Batch, Contest, Losses, value_at
from cafm.core.generator import Generator
from cafm.core.registry import Component, make
from cafm.training.updates import count_updates
from cafm.utils.errors import require

BATCH = 8
STEPS = (*range(100), 1000, 10**6)


class _TinyNetworks:
    shape = (2, 2, 2)

    def generator(self, **arguments: Any) -> Generator:
        return Generator(self._network(**arguments), make("Linear"))

    def discriminator(self, **arguments: Any) -> nn.Module:
        return self._network(**{"output": "scalar", **arguments})

    def _network(self, **arguments: Any) -> nn.Module:
        return perturbed(make("MLP", **{"shape": self.shape, "classes": 1, "width": 8, **arguments}))


def _batch(discrete: bool = False) -> Batch:
    x, noise = torch.randn(2, BATCH, *_TinyNetworks.shape)
    t = torch.linspace(0.1, 0.9, BATCH)
    condition = TensorDict(label=torch.arange(BATCH) % 2, batch_size=[BATCH])
    return Batch(x, noise, t, condition, t / 2 if discrete else None)


def check_objective(objective: Any) -> None:
    """Check that each player gets scalar losses, whose gradient reaches all of its parameters."""
    models = objective.models(_TinyNetworks())
    expect(
        isinstance(models.get(GENERATOR), Generator), 'models() must include "generator": build.generator().'
    )
    for player, model in models.items():
        for other in models.values():
            other.requires_grad_(other is model)
        losses = objective(player, models, _batch(ObjectiveOptions(objective).discrete), 0)
        expect(isinstance(losses, Losses) and losses.terms, "it must return Losses with at least one term.")
        for name, term in losses.terms.items():
            expect_tensor(term, (), f"the {player}'s term {name}")
        total = torch.stack(list(losses.terms.values())).sum()
        expect(total.requires_grad, f"the {player}'s loss does not depend on its parameters.")
        total.backward()
        _expect_gradients(model)


def check_formulation(formulation: Any, **arguments: Any) -> None:
    """Check a formulation's shapes and gradients, and that each logit depends on one sample and velocity."""
    require(
        isinstance(formulation, Component), "Check a formulation by its class or name, not as an instance."
    )
    module = formulation.build(build=_TinyNetworks(), **arguments)
    expect(isinstance(module, nn.Module), "it must be a torch.nn.Module that owns its networks.")
    x, _, t, condition, *_ = _batch()
    velocities = torch.randn(2, *x.shape, requires_grad=True)
    logits, potential = module(x, t, condition, velocities)
    expect_tensor(logits, (2, BATCH), "the logits")
    expect_tensor(potential, (BATCH,), "the potential")
    alone = module(x[:3], t[:3], condition[:3], velocities[1:, :3])[0]
    expect(
        relative_error(alone, logits[1:, :3]) < 1e-4, "a logit depends on the other samples or velocities."
    )
    logits.sum().backward()
    expect(
        velocities.grad is not None and velocities.grad.any(), "the logits give the velocities no gradient."
    )
    _expect_gradients(module)


def _expect_gradients(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        expect(parameter.grad is not None, f"{name} gets no gradient, which would stall DDP.")
        expect_tensor(parameter.grad, parameter.shape, f"the gradient of {name}")


def check_contrastive(contrastive: Any) -> None:
    """Check that both losses are finite for large logits, and push the logits the right way."""
    for player in (DISCRIMINATOR, GENERATOR):
        function = getattr(contrastive, player)
        for scale in (1, 200):
            real, fake = scale * torch.randn(2, BATCH)
            expect_tensor(function(real, fake), (), f"the {player}'s loss for logits near ±{scale}")
        logits = torch.zeros(2, BATCH, requires_grad=True)
        (slopes,) = torch.autograd.grad(function(*logits), logits)
        real, fake = slopes.sum(1)
        if player == DISCRIMINATOR:
            expect(
                real < 0 < fake, "the discriminator's loss must fall as real logits rise and fake ones fall."
            )
        else:
            expect(fake < 0, "the generator's loss must fall as fake logits rise.")


def check_regularizer(regularizer: Any) -> None:
    """Check a regularizer's player and weight, and that its value depends on that player."""
    player = getattr(regularizer, "player", None)
    expect(
        player in (GENERATOR, DISCRIMINATOR), 'its attribute `player` must be "generator" or "discriminator".'
    )
    expect(hasattr(regularizer, "weight"), "it needs an attribute `weight`, a number or a curve.")
    check_curve(lambda step: value_at(regularizer.weight, step))
    real, fake, slope = torch.randn(3, BATCH, *_TinyNetworks.shape)
    fake.requires_grad_(player == GENERATOR)
    slope.requires_grad_(player == DISCRIMINATOR)

    def rescore(candidates: torch.Tensor) -> torch.Tensor:
        return (candidates * slope[: candidates.shape[1]]).flatten(2).sum(2)

    candidates = torch.stack([real, fake])
    logits, potential = rescore(candidates), slope.flatten(1).sum(1)
    value = regularizer(Contest(candidates, logits, potential, fake, torch.ones(BATCH), rescore))
    expect_tensor(value, (), "its value")
    expect(value.requires_grad, f"its value does not depend on the {player}.")


def check_schedule(schedule: Any) -> None:
    """Check that a schedule names a player from the step alone, and counts its updates correctly."""
    players = [schedule(step) for step in STEPS]
    expect(all(isinstance(player, str) for player in players), 'it must return a name such as "generator".')
    _expect_pure(schedule, players)
    if ScheduleOptions(schedule).updates:
        claimed, counted = count_updates(schedule, 1000), Counter(map(schedule, range(1000)))
        expect(
            claimed == counted, f"updates(1000) gives {dict(claimed)}, but its steps give {dict(counted)}."
        )


def check_curve(curve: Any) -> None:
    """Check that a curve gives finite numbers from the step alone."""
    values = [curve(step) for step in STEPS]
    expect(
        all(isinstance(v, int | float) and math.isfinite(v) for v in values), "it must give finite numbers."
    )
    _expect_pure(curve, values)


def _expect_pure(function: Any, results: list[Any]) -> None:
    again = [function(step) for step in reversed(STEPS)][::-1]
    expect(again == results, "its result must depend on the step alone, or a resumed run would differ.")
