"""The whole loop, with its data and logs, against the bare steps inside it."""

import io
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import closing, redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np

from cafm.bench.contestant import configuration
from cafm.bench.data import photo, write_shard
from cafm.bench.measure import machine, seconds
from cafm.contracts.training import Batch
from cafm.errors import require
from cafm.parallel.world import World, default_device
from cafm.training.checkpoints import Checkpoints, Progress
from cafm.training.experiment import assemble
from cafm.training.loop import run_loop
from cafm.training.trainer import Numbers, Trainer

WARM_UP = 3  # steps


class _Enough(Exception):
    pass


class _Timed(Trainer):
    """Times each step once its batches are ready. Waiting for a GPU here only hides overlap."""

    limit: int
    bare: list[float]
    ends: list[float]

    def step(self, step: int, batches: Iterable[Batch]) -> tuple[str, list[Numbers]]:
        if step == self.limit:
            raise _Enough
        ready, results = list(batches), []
        self.bare.append(seconds(lambda: results.append(Trainer.step(self, step, ready)), self.world.device))
        self.ends.append(time.perf_counter())
        return results[0]


def run(model: str, batch: int, steps: int, overrides: Sequence[str] = ()) -> dict[str, Any]:
    require(not model.upper().startswith("SIT"), "This benchmark reads pixels, so it takes MLP or a JiT.")
    world = World(default_device())
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        settings = [
            f"BATCH={batch}",
            "MICRO_BATCH=None",
            "STEPS=1000000",
            f"Execution.log_every={min(steps, 100)}",
        ]
        if model.upper() != "MLP":
            photos = [{"jpg": photo(np.random.default_rng(seed), 256)} for seed in range(16)]
            settings.append(f"DATA={write_shard(folder / 'data' / 'shard.tar', photos, 2048)}")
        settings += ["CHECKPOINT_EVERY=1000000", "Execution.preview_every=None", *overrides]
        experiment = assemble(configuration(model, *settings), strict=False)
        trainer = _Timed(experiment, world)
        trainer.limit, trainer.bare, trainer.ends = WARM_UP + steps, [], []
        try:
            with closing(Checkpoints(folder, world, keep=1)) as checkpoints, redirect_stderr(io.StringIO()):
                run_loop(experiment, trainer, checkpoints, Progress(), folder)
        except _Enough:
            pass
    whole, bare = trainer.ends[-1] - trainer.ends[WARM_UP - 1], sum(trainer.bare[WARM_UP:])
    timings = {"loop_seconds": whole / steps, "bare_seconds": bare / steps, "overhead": whole / bare - 1}
    return {"model": model, "batch": batch, **machine(world.device), **timings}


def describe(result: dict[str, Any]) -> str:
    return (
        f"{result['model']}, batch {result['batch']}: {1000 * result['loop_seconds']:,.2f} ms a step in the loop, "
        f"{1000 * result['bare_seconds']:,.2f} ms bare; overhead {result['overhead']:.1%}"
    )
