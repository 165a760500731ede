"""Trains one run in its folder: starts it, resumes it, extends it, or finds it complete."""

import logging
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from cafm.config.config import Config
from cafm.parallel.lock import exclusive
from cafm.parallel.world import World
from cafm.training import folder as files
from cafm.training.checkpoint_files import Progress
from cafm.training.checkpoints import Checkpoints
from cafm.training.costs import outline
from cafm.training.experiment import Experiment, assemble
from cafm.training.history import History
from cafm.training.inheritance import keep_inferred
from cafm.training.inputs import DATA, identify
from cafm.training.loop import run_loop
from cafm.training.outputs import Outputs
from cafm.training.restore import restore
from cafm.training.trainer import Trainer
from cafm.utils.errors import UsageError
from cafm.utils.randomness import seeded

logger = logging.getLogger(__name__)


def train_run(
    config: Config, folder: Path, world: World, strict: bool = True, accept: Collection[str] = ()
) -> None:
    """Train the run in `folder` to its end, from wherever it stands.

    A study passes `strict=False`, since it judges its runs' bindings together. `accept` names the inputs
    that may have changed since the run began.
    """
    config.require_complete()
    resuming = world.on_first(files.saved_checkpoints, folder)
    if saved := world.on_first(files.saved_config, folder):
        config = config.copy()
        keep_inferred(config, saved)
    experiment = assemble(config, saved if resuming else None, strict)
    description = outline(experiment, world.size)  # refuses a batch that the ranks cannot share
    effective, steps = experiment.usage.effective(), experiment.run.steps
    inputs = identify(experiment, effective, world)

    with exclusive(folder, world):
        history = world.on_first(History, folder, effective, inputs, accept)
        if world.on_first(history.is_complete, steps, bool(experiment.evaluation)):
            logger.info(f"{folder} is complete." + (" A larger STEPS extends it." if strict else ""))
            return
        world.on_first(history.make_resumable, steps, accept)
        logger.info(f"{folder}: {description}")
        with (
            _explaining_memory(experiment, world),
            seeded(world.device, experiment.run.seed),
            closing(Checkpoints(folder, world, experiment.execution.keep)) as checkpoints,
        ):
            progress = checkpoints.latest() or Progress()
            trainer = Trainer(experiment, world, resuming=progress.step > 0)
            if progress.step:
                restore(trainer, files.checkpoint_path(folder, progress.step), checkpoints.group)
                logger.info(f"Resuming from step {progress.step:,}.")
            if DATA in history.changed:
                progress.data = []  # a position in other shards
            outputs = Outputs(experiment, trainer, folder)  # may still refuse, so it comes before any change
            world.on_first(history.begin, progress.step, steps)
            run_loop(experiment, trainer, checkpoints, progress, outputs)


@contextmanager
def _explaining_memory(experiment: Experiment, world: World) -> Iterator[None]:
    """Turn running out of memory into advice."""
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)):
            raise
        raise UsageError(
            f"Out of memory on {world.device} with {experiment.micro_batch(world.size)} samples at once. Set a "
            "smaller MICRO_BATCH, which keeps the global BATCH. If 1 is too many, set Execution.recompute=True "
            "or PARALLEL=fsdp. `cafm check` estimates the memory."
        ) from error
