"""A cycle of 16 D steps and one G step, on cafm's default path and as the paper's authors run it."""

import logging
from collections.abc import Sequence
from functools import partial
from statistics import fmean, median
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from cafm.cli.bench.measure import in_turns, machine, matrix_rate, stopwatch
from cafm.cli.bench.trainer import BenchTrainer, Pool, configuration, with_recipe
from cafm.config.config import Config
from cafm.core.contracts.training import DISCRIMINATOR, GENERATOR
from cafm.training.experiment import assemble
from cafm.training.memory import example_condition
from cafm.utils.precision import onednn_is_faster_and_exact

D_STEPS = 16  # for each G step
# Algorithm 1 with every token in D's last block. Any β₁ above 0 makes Adam keep both moments, as AdamW does.
ALGORITHM_1 = [
    "JVP.mode=forward",
    "Optimizer.betas=(1e-12, 0.95)",
    "SiT.shortcut=False",
    "JiT.shortcut=False",
]
DEFAULT, FM = "default", "flow matching"
EAGER, COMPILED, WITH_ONEDNN = "baseline, eager", "baseline, compiled", "baseline, with our oneDNN"
RATIOS = (
    "speedup",
    "speedup_at_equal_products",
    "memory_ratio",
    "epoch_in_fm_epochs",
    "share_of_matrix_rate",
)
logger = logging.getLogger(__name__)


def run(
    model: str,
    batch: int,
    precision: str | None,
    rounds: int,
    alone: bool = False,
    overrides: Sequence[str] = (),
    gin: str | None = None,
) -> dict[str, Any]:
    """Time the default path, or the recipe in `gin`, and unless it runs `alone`, flow matching and the baselines."""
    ours = [*overrides, f"PRECISION={precision}"] if precision else overrides
    pool: Pool = {}
    if gin:  # its D is another, so it shares no weights
        default = BenchTrainer(with_recipe(configuration(model, *ours), gin, ours), batch, {})
    else:
        default = BenchTrainer(configuration(model, *ours), batch, pool)
    trainers, device = {DEFAULT: default}, default.device
    if not alone:
        for name, settings in _baselines(default).items():
            config = configuration(model, *overrides, *ALGORITHM_1, *settings)
            trainers[name] = BenchTrainer(config, batch, pool, math_attention=True)
        trainers[FM] = BenchTrainer(configuration(model, *ours, objective="fm"), batch, pool)

    def time_step(name: str, player: str) -> float:
        # A recipe's steps of D may differ from each other, as under replay, so all of a cycle's are timed.
        count = D_STEPS if gin and (name, player) == (DEFAULT, DISCRIMINATOR) else 1
        return fmean(stopwatch(device)(partial(trainers[name].step, player)) for _ in range(count))

    timers = {
        (name, player): partial(time_step, name, player)
        for name, trainer in trainers.items()
        for player in trainer.turns
    }
    logger.info(f"{model}: warming up and compiling")
    warm_up = {key: timer() for key, timer in timers.items()}
    times = in_turns(model, timers, rounds)
    paths = {}
    for name, trainer in trainers.items():
        medians = {player: median(times[name, player]) for player in trainer.turns}
        paths[name] = _summary(trainer, medians, sum(warm_up[name, player] for player in medians), batch)

    speeds = {name: path["images_per_second"] for name, path in paths.items()}
    result = {"model": model, "batch": batch, **machine(device), "paths": paths}
    if gin:
        result["recipe"] = gin
    else:
        work = speeds[DEFAULT] * _operations(configuration(model, *overrides))
        result["share_of_matrix_rate"] = work / matrix_rate(default.trainer.run.precision, device)
    if not alone:
        baseline = max(paths.keys() & {EAGER, COMPILED}, key=speeds.__getitem__)
        result["speedup"] = speeds[DEFAULT] / speeds[baseline]
        if default.matmul_precision == trainers[baseline].matmul_precision:
            result["speedup_at_equal_products"] = speeds[DEFAULT] / speeds.get(WITH_ONEDNN, speeds[baseline])
        result["memory_ratio"] = paths[DEFAULT]["peak_memory_bytes"] / paths[baseline]["peak_memory_bytes"]
        result["epoch_in_fm_epochs"] = speeds[FM] / speeds[DEFAULT]
    return result


def _baselines(default: BenchTrainer) -> dict[str, list[str]]:
    """Each baseline's overrides: eager, compiled if the default path is, and with oneDNN if that uses it."""
    compiled = default.trainer.layout.compiled
    baselines = {EAGER: ["Execution.compile=False", "Execution.onednn=False"]}
    if compiled:
        baselines[COMPILED] = ["Execution.compile=True", "Execution.onednn=False"]
    if default.device.type == "cpu" and default.trainer.execution.onednn and onednn_is_faster_and_exact():
        baselines[WITH_ONEDNN] = [f"Execution.compile={compiled}"]
    return baselines


def _summary(path: BenchTrainer, medians: dict[str, float], warm_up: float, batch: int) -> dict[str, Any]:
    g_step, d_step = medians[GENERATOR], medians.get(DISCRIMINATOR)  # flow matching has only G steps
    return {
        "images_per_second": (D_STEPS + 1) * batch / (D_STEPS * (d_step or g_step) + g_step),
        "d_step_seconds": d_step,
        "g_step_seconds": g_step,
        "warm_up_seconds": warm_up,
        "peak_memory_bytes": path.peak_bytes(),
        "precision": path.trainer.run.precision,
        "compiled": path.trainer.layout.compiled,
    }


def _operations(config: Config) -> float:
    """The matrix work for an image in reverse mode: G + 6 D on a D step, and 3 G + 2 D on a G step."""
    experiment, meta = assemble(config, strict=False), torch.device("meta")
    x, t = torch.empty(1, *experiment.data.shape, device=meta), torch.empty(1, device=meta)
    forward = {}
    for player, network in experiment.networks:
        with FlopCounterMode(display=False) as counter:
            network.to(meta)(x, t, example_condition(experiment.data.conditioner, 1, meta))
        forward[player] = counter.get_total_flops()
    g, d = forward[GENERATOR], forward[DISCRIMINATOR]
    return (D_STEPS * (g + 6 * d) + 3 * g + 2 * d) / (D_STEPS + 1)


def describe(result: dict[str, Any]) -> str:
    """Format the paths as a table, with the ratios below it."""
    lines = [f"{result['model']}, batch {result['batch']}, {result['device']}, torch {result['torch']}"]
    if "recipe" in result:
        lines.append(f"The default path is {result['recipe']}, which need not be the baseline's algorithm.")
    lines.append(f"{'':36}{'images/s':>10}{'D step':>10}{'G step':>10}{'peak memory':>14}{'warm-up':>10}")
    for name, path in result["paths"].items():
        steps = "".join(
            f"{path[key]:9.3f}s" if path[key] else " " * 10 for key in ("d_step_seconds", "g_step_seconds")
        )
        costs = f"{path['peak_memory_bytes'] / 2**30:10.2f} GiB{path['warm_up_seconds']:9.1f}s"
        lines.append(f"{name:28}{path['precision']:8}{path['images_per_second']:10.2f}{steps}{costs}")
    return "\n".join([*lines, ", ".join(f"{name} {result[name]:.2f}" for name in RATIOS if name in result)])
