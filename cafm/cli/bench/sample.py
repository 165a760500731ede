"""cafm's samplers against the schedule of network calls in SiT's and JiT's published code."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from torch import Tensor

from cafm.checks.flow import perturbed
from cafm.cli.bench.measure import in_turns, machine, relative_error, seconds
from cafm.cli.bench.trainer import architecture
from cafm.core.generator import Generator
from cafm.core.registry import make, spec_of
from cafm.models.model import Model
from cafm.models.noise import Noise
from cafm.parallel.world import default_device
from cafm.utils.errors import require
from cafm.utils.precision import arithmetic
from cafm.utils.randomness import seeded

CLASSES = 1000


def published_sit(model: Model, labels: list[int], draw: Noise, steps: int) -> Tensor:
    """Sample as SiT's code does, where the drift and the score each call the network at the same point."""
    scale, x = model.sampling.guidance, draw()

    def velocity(x: Tensor, t: float) -> Tensor:
        if scale == 1:
            return model.velocity(x, t, plain)
        conditional, free = model.velocity(torch.cat([x, x]), t, doubled).chunk(2)
        return torch.cat([free.lerp(conditional, scale)[:, :3], conditional[:, 3:]], dim=1)

    def drift(x: Tensor, t: float) -> Tensor:
        score = -(x + (1 - t) * velocity(x, t)) / t
        return t * score - velocity(x, t)

    plain, doubled = model.condition(labels), model.condition([*labels, *[None] * len(labels)])
    for t, later in pairwise(torch.linspace(1, 0.04, steps, dtype=torch.float64).tolist()):
        x = x + (t - later) * drift(x, t) + math.sqrt(2 * t * (t - later)) * draw()
    return x + 0.04 * drift(x, 0.04)


def published_jit(model: Model, labels: list[int], draw: Noise, steps: int) -> Tensor:
    """Sample as JiT's code does, which always runs the conditional and then the unconditional pass."""
    conditions = model.condition(labels), model.condition(None)
    x = model.sampling.noise_scale_for(model.shape) * draw()

    def velocity(x: Tensor, step: int) -> Tensor:
        conditional, free = (model.velocity(x, 1 - step / steps, condition) for condition in conditions)
        return free + (model.sampling.guidance if 10 * step > steps else 1) * (conditional - free)

    for step in range(steps - 1):
        slope = velocity(x, step)
        x = x - (slope + velocity(x - slope / steps, step + 1)) / (2 * steps)
    return x - velocity(x, steps - 1) / steps


def run(models: Sequence[str], batch: int, steps: int, guidance: float, rounds: int) -> dict[str, Any]:
    """Compare both samplers on a random network of each model."""
    device = default_device()
    results = {name: compare(random_model(name, device), batch, steps, guidance, rounds) for name in models}
    return {
        "batch": batch,
        "steps": steps,
        "guidance": guidance,
        **machine(device),
        "models": results,
        "speedup": min(result["speedup"] for result in results.values()),
    }


def random_model(name: str, device: torch.device) -> Model:
    """Build a model with random weights. It has no decoder, which would cost both samplers the same."""
    family, size, patch = named = architecture(name)
    require(size, f"{name} has no published sampler. Use a SiT or a JiT, such as SiT-B/2 or JiT-B/16.")
    shape = (4, named.side // 8, named.side // 8) if family == "SiT" else (3, named.side, named.side)
    with seeded(device, "bench"), device:  # a fresh network gives zero, and any two samplers would agree
        network = perturbed(make(family, shape=shape, classes=CLASSES, size=size, patch=patch), std=0.02)
    generator, labels = Generator(network, make("Linear")), make("Labels", classes=CLASSES)
    return Model(generator, shape, make("Pixels"), labels, make("Sampling", protocol=family.lower()))


@torch.no_grad()
def compare(model: Model, batch: int, steps: int, guidance: float, rounds: int) -> dict[str, Any]:
    """Count the network's passes of both samplers, time them, and measure how far their samples differ."""
    model = model.with_sampling(
        guidance=guidance, sampler=make(spec_of(model.sampling.sampler).name, steps=steps)
    )
    labels = [i % model.conditioner.classes for i in range(batch)]
    baseline = published_sit if model.sampling.protocol == "sit" else published_jit

    def published() -> Tensor:
        draw = Noise(0, range(batch), model.shape, like=next(model.generator.parameters()))
        with arithmetic(model.device, model.sampling.gpu_precision):
            return baseline(model, labels, draw, steps)

    paths = {"default": lambda: model.sample(labels, batch=batch), "published": published}
    (ours, our_passes), (theirs, their_passes) = (_counted(model, work) for work in paths.values())
    timers = {name: partial(seconds, work, model.device) for name, work in paths.items()}
    times = in_turns(type(model.generator.network).__name__, timers, rounds)
    return {
        "passes_per_image": {"default": our_passes // batch, "published": their_passes // batch},
        "images_per_second": {name: batch / median(values) for name, values in times.items()},
        "speedup": median(slow / fast for fast, slow in zip(*times.values(), strict=True)),
        "difference": relative_error(ours, theirs),
    }


def _counted(model: Model, work: Callable[[], Tensor]) -> tuple[Tensor, int]:
    """The result, and how many samples went through the network for it."""
    sizes: list[int] = []
    with model.generator.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
        return work(), sum(sizes)


def describe(result: dict[str, Any]) -> str:
    """Format the comparisons as a table."""
    lines = [
        f"{result['steps']} steps, guidance {result['guidance']:g}, batch {result['batch']}, "
        f"{result['device']}, torch {result['torch']}; in brackets the published schedule",
        f"{'':10}{'passes/image':>14}{'images/s':>18}{'speedup':>9}{'difference':>12}",
    ]
    for name, row in result["models"].items():
        passes = "{default} ({published})".format(**row["passes_per_image"])
        speed = "{default:.3g} ({published:.3g})".format(**row["images_per_second"])
        lines.append(f"{name:10}{passes:>14}{speed:>18}{row['speedup']:9.2f}{row['difference']:12.1e}")
    return "\n".join(lines)
