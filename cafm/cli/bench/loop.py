"""The whole loop, with its data and logs, against the bare steps inside it."""

import io
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import closing, redirect_stderr, suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from cafm.cli.bench.data import photo, write_shard
from cafm.cli.bench.measure import machine, seconds
from cafm.cli.bench.trainer import architecture, configuration
from cafm.core.contracts.training import Batch
from cafm.parallel.world import World, default_device
from cafm.training.checkpoints import Checkpoints, Progress
from cafm.training.experiment import Experiment, assemble
from cafm.training.loop import run_loop
from cafm.training.outputs import Outputs
from cafm.training.trainer import Numbers, Trainer
from cafm.utils.errors import require

WARM_UP = 3  # steps


class _Finished(Exception):
    """Ends the loop once enough steps are timed."""


class _TimedTrainer(Trainer):
    """Times each step from when its batches are ready. Waiting for a GPU here can only raise the overhead."""

    def __init__(self, experiment: Experiment, world: World, wanted: int) -> None:
        super().__init__(experiment, world)
        self.wanted = wanted
        self.bare: list[float] = []
        self.whole: list[float] = []  # from the end of the step before
        self.warm: set[str] = set()
        self.ended = 0.0

    def step(self, step: int, batches: Iterable[Batch]) -> tuple[str, list[Numbers]]:
        if len(self.bare) == self.wanted:
            raise _Finished
        ready, results = list(batches), []
        bare = seconds(lambda: results.append(Trainer.step(self, step, ready)), self.world.device)
        player, now = self.run.schedule(step), time.perf_counter()
        # A player's first step compiles, and would dwarf the rest.
        if step >= WARM_UP and player in self.warm:
            self.bare.append(bare)
            self.whole.append(now - self.ended)
        self.warm.add(player)
        self.ended = now
        return results[0]


def run(model: str, batch: int, steps: int, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Train for `steps` timed steps, and compare the loop's time for a step with the step's own."""
    family = architecture(model).family
    require(family != "SiT", "This benchmark reads pixels, so it takes MLP or a JiT.")
    world = World(default_device())
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        settings = [
            f"BATCH={batch}",
            "MICRO_BATCH=None",
            "STEPS=1000000",
            f"Execution.log_every={min(steps, 100)}",
        ]
        if family == "JiT":
            photos = [{"jpg": photo(np.random.default_rng(seed), 256)} for seed in range(16)]
            settings.append(f"DATA={write_shard(folder / 'data' / 'shard.tar', photos, 2048)}")
        settings += ["CHECKPOINT_EVERY=1000000", "Execution.preview_every=None", *overrides]
        experiment = assemble(configuration(model, *settings), strict=False)
        trainer = _TimedTrainer(experiment, world, steps)
        with (
            suppress(_Finished),
            closing(Checkpoints(folder, world, keep=1)) as checkpoints,
            redirect_stderr(io.StringIO()),
        ):
            run_loop(experiment, trainer, checkpoints, Progress(), Outputs(experiment, trainer, folder))
    whole, bare = fmean(trainer.whole), fmean(trainer.bare)
    timings = {"loop_seconds": whole, "bare_seconds": bare, "overhead": whole / bare - 1}
    return {"model": model, "batch": batch, **machine(world.device), **timings}


def describe(result: dict[str, Any]) -> str:
    """Format the result as one line."""
    return (
        f"{result['model']}, batch {result['batch']}: {1000 * result['loop_seconds']:,.2f} ms a step in the loop, "
        f"{1000 * result['bare_seconds']:,.2f} ms bare; overhead {result['overhead']:.1%}"
    )
