"""A cycle of 16 D steps and one G step, on cafm's default path and as the paper's authors run it."""

import logging
from collections.abc import Sequence
from functools import partial
from statistics import median
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from cafm.cli.bench.measure import machine, matrix_rate, seconds
from cafm.cli.bench.trainer import BenchTrainer, Pool, configuration
from cafm.config.config import Config
from cafm.core.contracts.training import DISCRIMINATOR, GENERATOR
from cafm.training.experiment import assemble
from cafm.training.memory import example_condition
from cafm.utils.precision import onednn_is_faster_and_exact

RATIO = 16
# Algorithm 1 with every token in D's last block. Any β₁ above 0 makes Adam keep both moments, as AdamW does.
ALGORITHM_1 = [
    "JVP.mode=forward",
    "Optimizer.betas=(1e-12, 0.95)",
    "SiT.shortcut=False",
    "JiT.shortcut=False",
]
DEFAULT, FM = "default", "flow matching"
EAGER, COMPILED, WITH_ONEDNN = "baseline, eager", "baseline, compiled", "baseline, with our oneDNN"
logger = logging.getLogger(__name__)


def run(
    model: str,
    batch: int,
    precision: str | None,
    rounds: int,
    alone: bool = False,
    overrides: Sequence[str] = (),
) -> dict[str, Any]:
    ours = [*overrides, *[f"PRECISION={precision}"] * bool(precision)]
    pool: Pool = {}
    default = BenchTrainer(configuration(model, *ours), batch, pool)
    trainers, device = {DEFAULT: default}, default.device
    if not alone:
        trainers[FM] = BenchTrainer(configuration(model, *ours, objective="fm"), batch, pool)
        for name, settings in _baselines(default).items():
            config = configuration(model, *overrides, *ALGORITHM_1, *settings)
            trainers[name] = BenchTrainer(config, batch, pool, math_attention=True)

    times: dict[str, Any] = {name: {p: [] for p in c.trainer.players} for name, c in trainers.items()}
    for number in range(rounds + 1):
        logger.info(
            f"{model}: round {number} of {rounds}" if number else f"{model}: warming up and compiling"
        )
        for name, candidate in trainers.items():
            for player, measured in times[name].items():
                measured.append(seconds(partial(candidate.step, player), device))
    paths = {name: _summary(candidate, times[name], batch) for name, candidate in trainers.items()}

    speeds = {name: path["images_per_second"] for name, path in paths.items()}
    work = speeds[DEFAULT] * _operations(configuration(model, *overrides))
    result = {"model": model, "batch": batch, **machine(device), "paths": paths}
    result["share_of_matrix_rate"] = work / matrix_rate(default.trainer.run.precision, device)
    if not alone:
        baseline = max(paths.keys() & {EAGER, COMPILED}, key=speeds.__getitem__)
        result["speedup"] = speeds[DEFAULT] / speeds[baseline]
        if default.products == trainers[baseline].products:
            result["speedup_at_equal_products"] = speeds[DEFAULT] / speeds.get(WITH_ONEDNN, speeds[baseline])
        result["memory_ratio"] = paths[DEFAULT]["peak_memory_bytes"] / paths[baseline]["peak_memory_bytes"]
        result["epoch_in_fm_epochs"] = speeds[FM] / speeds[DEFAULT]
    return result


def _baselines(default: BenchTrainer) -> dict[str, list[str]]:
    """Stock torch's matrix products, compiled too if ours is; and oneDNN's, where ours come from there."""
    compiled = default.trainer.layout.compiled
    baselines = {EAGER: ["Execution.compile=False", "Execution.onednn=False"]}
    if compiled:
        baselines[COMPILED] = ["Execution.compile=True", "Execution.onednn=False"]
    if default.device.type == "cpu" and default.trainer.execution.onednn and onednn_is_faster_and_exact():
        baselines[WITH_ONEDNN] = [f"Execution.compile={compiled}"]
    return baselines


def _summary(candidate: BenchTrainer, times: dict[str, list[float]], batch: int) -> dict[str, Any]:
    """Each player's first time is its warm-up. Flow matching has only G steps."""
    g_step = median(times[GENERATOR][1:])
    d_step = median(times[DISCRIMINATOR][1:]) if DISCRIMINATOR in times else None
    return {
        "images_per_second": (RATIO + 1) * batch / (RATIO * (d_step or g_step) + g_step),
        "d_step_seconds": d_step,
        "g_step_seconds": g_step,
        "warm_up_seconds": sum(values[0] for values in times.values()),
        "peak_memory_bytes": candidate.peak_bytes(),
        "precision": candidate.trainer.run.precision,
        "compiled": candidate.trainer.layout.compiled,
    }


def _operations(config: Config) -> float:
    """The matrix work that reverse mode needs for an image: G + 6 D on a D step, and 3 G + 2 D on a G step."""
    experiment, meta = assemble(config, strict=False), torch.device("meta")
    x, t = torch.empty(1, *experiment.data.shape, device=meta), torch.empty(1, device=meta)
    forward = {}
    for player, network in experiment.networks:
        with FlopCounterMode(display=False) as counter:
            network.to(meta)(x, t, example_condition(experiment.data.conditioner, 1, meta))
        forward[player] = counter.get_total_flops()
    g, d = forward[GENERATOR], forward[DISCRIMINATOR]
    return (RATIO * (g + 6 * d) + 3 * g + 2 * d) / (RATIO + 1)


def describe(result: dict[str, Any]) -> str:
    lines = [f"{result['model']}, batch {result['batch']}, {result['device']}, torch {result['torch']}"]
    lines.append(f"{'':36}{'images/s':>10}{'D step':>10}{'G step':>10}{'peak memory':>14}{'warm-up':>10}")
    for name, path in result["paths"].items():
        steps = "".join(
            f"{path[key]:9.3f}s" if path[key] else " " * 10 for key in ("d_step_seconds", "g_step_seconds")
        )
        costs = f"{path['peak_memory_bytes'] / 2**30:10.2f} GiB{path['warm_up_seconds']:9.1f}s"
        lines.append(f"{name:28}{path['precision']:8}{path['images_per_second']:10.2f}{steps}{costs}")
    ratios = (
        "speedup",
        "speedup_at_equal_products",
        "memory_ratio",
        "epoch_in_fm_epochs",
        "share_of_matrix_rate",
    )
    return "\n".join([*lines, ", ".join(f"{name} {result[name]:.2f}" for name in ratios if name in result)])
