"""Estimates what a run will cost, before it starts."""

import math
import os
import shutil
from importlib.util import find_spec

from torch import nn

from cafm.core.contracts.options import SourceOptions
from cafm.core.contracts.training import GENERATOR
from cafm.parallel.world import World
from cafm.training.experiment import Experiment
from cafm.training.updates import is_exact
from cafm.utils.base_weights import weight_count
from cafm.utils.errors import counted
from cafm.utils.threads import forward_work

SMALLEST_COMPILED = 500_000  # parameters; below this, calling a compiled block costs as much as it saves
WORK_WORTH_COMPILING = {"cpu": 3e11, "cuda": 1e13}  # parameters × samples on each rank


def parameter_count(model: nn.Module) -> int:
    """Count a model's parameters."""
    return sum(parameter.numel() for parameter in model.parameters())


def can_compile(device_type: str) -> bool:
    """Whether this machine has the compilers that `torch.compile` needs."""
    if device_type == "cuda":
        return bool(find_spec("triton") and (os.environ.get("CC") or shutil.which("gcc")))
    return bool(shutil.which(os.environ.get("CXX", "g++")))


def worth_compiling(experiment: Experiment, world: World) -> bool:
    """Whether the run is long and large enough to win back the minute or two that compiling takes."""
    parameters = weight_count(experiment.models[GENERATOR])
    work = parameters * experiment.run.steps * experiment.data.batch / world.size
    return (
        parameters >= SMALLEST_COMPILED
        and work >= WORK_WORTH_COMPILING[world.device.type]
        and all(world.gather(can_compile(world.device.type)))
    )


def step_work(experiment: Experiment, ranks: int) -> float:
    """Estimate the largest forward pass of a step, from which a CPU run chooses its number of threads."""
    data = experiment.data
    if data.shape != tuple(data.info.shape) and not data.info.codec:
        return math.inf  # every batch passes through an autoencoder, which may dwarf the networks
    batch = experiment.micro_batch(ranks)
    models = (*experiment.models.values(), *experiment.separate_frozen.values())
    return max(forward_work(model, data.shape, batch) for model in models)


def outline(experiment: Experiment, ranks: int) -> str:
    """Describe a run's networks and length, with the number of G's updates, which is easily overestimated."""
    data, run = experiment.data, experiment.run
    lines = []
    for player, model in experiment.models.items():
        names = [type(network).__name__ for owner, network in experiment.networks if owner == player]
        if experiment.updates is None:
            updates = f"updated when {type(run.schedule).__name__} decides"
        else:
            updates = counted(experiment.updates[player], "update")
            if not is_exact(run.schedule, run.steps):
                updates = f"about {updates}"
        size, base = f"{parameter_count(model):,} parameters", weight_count(model) - parameter_count(model)
        if base:
            size += f" on a frozen base of {base:,}"
        lines.append(f"{player}: {' + '.join(names)}, {size}, {updates}")
    for name, frozen in experiment.frozen.items():
        lines.append(
            f"{name}: {type(frozen.network).__name__}, {parameter_count(frozen.model):,} parameters, frozen"
        )
    micro_batch = experiment.micro_batch(ranks)
    length = f"{run.steps:,} steps of batch {data.batch}"
    if micro_batch < data.batch:
        length += f" = {ranks} rank(s) × {data.batch // ranks // micro_batch} pass(es) × {micro_batch}"
    if data.info.count:
        length += f", {run.steps * data.batch / data.info.count:,.1f} epochs"
    shape = " × ".join(map(str, data.shape))
    source = SourceOptions(data.source).name or type(data.source).__name__
    heading = f"{type(run.objective).__name__} on {source} ({shape}): {length}, {run.precision}"
    return "\n  ".join([heading, *lines])
