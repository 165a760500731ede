"""Checks of objectives and their parts, on a tiny MLP."""

import copy
import math
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tensordict import TensorDict
from torch import nn

from cafm.checks.expect import expect, expect_tensor, relative_error
from cafm.checks.flow import perturbed
from cafm.core.contracts.options import ObjectiveOptions, RegularizerOptions, ScheduleOptions, StateOptions
from cafm.core.contracts.training import ADVANTAGE, DISCRIMINATOR, GENERATOR, Batch, Contest, Losses
from cafm.core.generator import Generator
from cafm.core.registry import Component, make
from cafm.training.optimization import Optimization
from cafm.training.stateful import is_adaptive
from cafm.training.updates import count_updates
from cafm.utils import nested
from cafm.utils.errors import require
from cafm.utils.precision import CPU

BATCH = 8
STATISTICS = ("loss", "adversarial", ADVANTAGE, "logit_real", "logit_fake", "gradient_norm")
STEPS = (*range(100), 1000, 10**6)


class _TinyNetworks:
    shape = (2, 2, 2)

    def __init__(self) -> None:
        self.frozen: list[nn.Module] = []

    def teacher(self, name: str = "teacher") -> Generator:
        self.frozen.append(teacher := self.generator().requires_grad_(False))
        return teacher

    def backbone(self, name: str = "backbone", **arguments: Any) -> nn.Module:
        self.frozen.append(backbone := self._network(**arguments).requires_grad_(False))
        return backbone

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
    build = _TinyNetworks()
    models = objective.models(build)
    trained = {name: [p for p in model.parameters() if p.requires_grad] for name, model in models.items()}
    expect(
        isinstance(models.get(GENERATOR), Generator), 'models() must include "generator": build.generator().'
    )
    for player, model in models.items():
        if model in build.frozen:
            continue
        for other, parameters in trained.items():
            for parameter in parameters:
                parameter.requires_grad_(other == player)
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
        if not parameter.requires_grad:
            continue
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
    check_curve(regularizer.weight if callable(regularizer.weight) else lambda step: regularizer.weight)
    real, fake, slope = torch.randn(3, BATCH, *_TinyNetworks.shape)
    fake.requires_grad_(player == GENERATOR)
    slope.requires_grad_(player == DISCRIMINATOR)

    def rescore(candidates: torch.Tensor) -> torch.Tensor:
        return (candidates * slope[: candidates.shape[1]]).flatten(2).sum(2)

    candidates = torch.stack([real, fake])
    logits, potential = rescore(candidates), slope.flatten(1).sum(1)
    build, declared = _TinyNetworks(), RegularizerOptions(regularizer).models
    models = {GENERATOR: build.generator().requires_grad_(player == GENERATOR)}
    models |= declared(build) if declared else {}
    x, _, t, condition, *_ = _batch()
    span = torch.ones(BATCH)
    value = regularizer(
        Contest(candidates, logits, potential, fake, span, rescore, x, t, condition, real, models)
    )
    expect_tensor(value, (), "its value")
    expect(value.requires_grad, f"its value does not depend on the {player}.")


def check_schedule(schedule: Any) -> None:
    """Check that a schedule names a player from the step alone, and counts its updates correctly."""
    if is_adaptive(schedule):
        players = _expect_resumable(schedule)
        expect(
            all(isinstance(player, str) for player in players), 'it must return a name such as "generator".'
        )
        return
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
    adaptive = is_adaptive(curve)
    values = _expect_resumable(curve) if adaptive else [curve(step) for step in STEPS]
    expect(
        all(isinstance(v, int | float) and math.isfinite(v) for v in values), "it must give finite numbers."
    )
    if not adaptive:
        _expect_pure(curve, values)


def check_optimizer(method: Any) -> None:
    """Check that an optimizer lowers a loss, and continues exactly from its saved state."""
    settings = make("Optimizer", rate=0.01, method=method)
    x, y = torch.randn(2, BATCH, 4)

    def start() -> tuple[nn.Module, Optimization]:
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        return model, Optimization(settings, dict(model.named_parameters()))

    def train(model: nn.Module, optimization: Optimization) -> list[float]:
        losses = []
        for step in range(5):
            model.zero_grad()
            (loss := (model(x) - y).square().mean()).backward()
            optimization.step(step, skip=torch.zeros(()))
            losses.append(loss.item())
        return losses

    (model, optimization), (twin, resumed) = start(), start()
    losses = train(model, optimization)
    expect(losses[-1] < losses[0], "five of its steps at a rate of 0.01 do not lower a simple loss.")
    resumed.prepare(_stored(optimization.state_dict()))
    twin.load_state_dict(model.state_dict())
    for name, tensor in resumed.tensors().items():
        tensor.copy_(optimization.tensors()[name])
    expect(
        train(model, optimization) == train(twin, resumed),
        "it must keep all that it remembers in `state` or `param_groups`, or a resumed run would differ.",
    )


def _expect_resumable(component: Any) -> list[Any]:
    """Run a schedule or a curve with state on made-up statistics, resume it midway, and return its answers."""
    options = StateOptions(component)
    expect(options.state_dict and options.load_state_dict, "it needs both state_dict and load_state_dict.")
    numbers = torch.rand(200).tolist()

    def answers(instance: Any, steps: range) -> list[Any]:
        given = []
        for step in steps:
            given.append(instance(step))
            player = given[-1] if isinstance(given[-1], str) else (DISCRIMINATOR, GENERATOR)[step % 2]
            if observe := StateOptions(instance).observe:
                observe(step, player, dict.fromkeys(STATISTICS, numbers[step]) | {"skipped": 0.0})
        return given

    unbroken = copy.deepcopy(component)
    earlier = answers(unbroken, range(53))
    resumed = copy.deepcopy(component)
    resumed.load_state_dict(_stored(unbroken.state_dict()))
    later = answers(unbroken, range(53, 200))
    expect(
        answers(resumed, range(53, 200)) == later,
        "its state_dict must hold all that it remembers, or a resumed run would differ.",
    )
    return earlier + later


def _stored(state: Any) -> Any:
    """Return the state as it comes back from a checkpoint."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "state")
        path.write_bytes(nested.to_bytes(state))
        return nested.read(path, CPU)


def _expect_pure(function: Any, results: list[Any]) -> None:
    again = [function(step) for step in reversed(STEPS)][::-1]
    expect(again == results, "its result must depend on the step alone, or a resumed run would differ.")
