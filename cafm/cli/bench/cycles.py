"""Times the training cycles of two ways to train one model, for the benchmarks that compare them."""

import logging
from collections.abc import Mapping
from functools import partial
from statistics import median
from typing import Any

from cafm.cli.bench.measure import in_turns, machine, stopwatch
from cafm.cli.bench.step import D_STEPS
from cafm.cli.bench.trainer import BenchTrainer
from cafm.core.contracts.training import DISCRIMINATOR, GENERATOR

logger = logging.getLogger(__name__)


def compare(model: str, batch: int, trainers: Mapping[str, BenchTrainer], rounds: int) -> dict[str, Any]:
    """Time two trainers in turns. `speedup` is the second's speed over the first's."""
    first, second = trainers
    device = trainers[first].device
    measure = stopwatch(device)
    timers = {
        (name, player): partial(measure, partial(trainer.step, player))
        for player in (DISCRIMINATOR, GENERATOR)
        for name, trainer in trainers.items()
    }
    logger.info(f"{model}: warming up and compiling")
    for timer in timers.values():
        timer()
    times = in_turns(model, timers, rounds)
    cycles = {
        name: [
            D_STEPS * d + g for d, g in zip(times[name, DISCRIMINATOR], times[name, GENERATOR], strict=True)
        ]
        for name in trainers
    }
    paths = {
        name: {
            "images_per_second": (D_STEPS + 1) * batch / median(cycles[name]),
            "d_step_seconds": median(times[name, DISCRIMINATOR]),
            "g_step_seconds": median(times[name, GENERATOR]),
            "peak_memory_bytes": trainer.peak_bytes()
            + (lora.base_bytes if (lora := trainer.trainer.lora) else 0),
        }
        for name, trainer in trainers.items()
    }
    ratios = sorted(a / b for a, b in zip(cycles[first], cycles[second], strict=True))  # within each round
    return {
        "model": model,
        "batch": batch,
        **machine(device),
        "paths": paths,
        "speedup": median(ratios),
        "speedup_range": [ratios[0], ratios[-1]],
        "memory_ratio": paths[second]["peak_memory_bytes"] / paths[first]["peak_memory_bytes"],
    }


def describe(result: dict[str, Any]) -> str:
    """Format the two ways as a table, with their ratios below it."""
    lines = [f"{result['model']}, batch {result['batch']}, {result['device']}, torch {result['torch']}"]
    lines.append(f"{'':20}{'images/s':>10}{'D step':>10}{'G step':>10}{'peak memory':>14}")
    for name, path in result["paths"].items():
        steps = f"{path['d_step_seconds']:9.3f}s{path['g_step_seconds']:9.3f}s"
        lines.append(
            f"{name:20}{path['images_per_second']:10.2f}{steps}{path['peak_memory_bytes'] / 2**30:10.2f} GiB"
        )
    low, high = result["speedup_range"]
    ratios = f"speedup {result['speedup']:.2f} ({low:.2f} to {high:.2f}), memory_ratio {result['memory_ratio']:.2f}"
    return "\n".join([*lines, ratios])
