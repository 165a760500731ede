"""One network's cycle in stages, and with its blocks wrapped from outside as those of diffusers' models are."""

from collections.abc import Sequence
from typing import Any

from cafm.cli.bench.cycles import compare, describe
from cafm.cli.bench.trainer import BenchTrainer, Pool, configuration
from cafm.derivatives.staged import prepare
from cafm.parallel.world import World, default_device
from cafm.training.costs import worth_compiling
from cafm.training.experiment import assemble

__all__ = ["describe", "run"]

UNPREPARED = ["Execution.compile=False", "Execution.recompute=False"]


def run(model: str, batch: int, rounds: int, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Time both ways, compiled and recomputed as the recipe and the overrides say."""
    experiment = assemble(configuration(model, *overrides), strict=False)
    recompute, compiled = experiment.execution.recompute, experiment.execution.compile
    if compiled is None:
        compiled = worth_compiling(experiment, World(default_device()))
    pool: Pool = {}
    trainers = {}
    for name, use_stages in (("stages", True), ("wrapped blocks", False)):
        trainers[name] = BenchTrainer(configuration(model, *overrides, *UNPREPARED), batch, pool)
        for player in trainers[name].trainer.players.values():
            prepare(player.model, recompute, compiled, use_stages=use_stages)
    return compare(model, batch, trainers, rounds) | {"compiled": compiled, "recompute": recompute}
