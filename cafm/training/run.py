"""One run in its folder: begun, resumed, extended, or found complete."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from cafm.config.config import Config
from cafm.errors import UsageError, require
from cafm.parallel.lock import exclusive
from cafm.parallel.world import World
from cafm.randomness import seeded
from cafm.training import folder as files
from cafm.training.checkpoints import Checkpoints, Progress, saved_checkpoints
from cafm.training.compatibility import keep_inferred
from cafm.training.costs import outline
from cafm.training.experiment import Experiment, assemble
from cafm.training.loop import run_loop
from cafm.training.trainer import Trainer
from cafm.weights.files import MODEL_FILE

logger = logging.getLogger(__name__)


def train_run(config: Config, folder: Path, world: World, strict: bool = True) -> None:
    """A study passes `strict=False`, since it judges its runs' bindings and lengths together."""
    config.require_complete()
    saved, resuming = world.on_first(lambda: (files.saved_config(folder), bool(saved_checkpoints(folder))))
    if saved:
        keep_inferred(config := config.copy(), saved)
    experiment = assemble(config, saved if resuming else None, strict)
    description = outline(experiment, world.size)  # refuses a batch that the ranks cannot share
    effective = experiment.usage.effective()
    with exclusive(folder, world):
        if saved := world.on_first(lambda: files.saved_config(folder)):  # again, now that nobody else writes
            files.require_same_run(folder, saved, effective)
        summary = world.on_first(lambda: files.read_summary(folder))
        if saved and summary and summary["steps"] == experiment.run.steps:
            logger.info(f"{folder} is complete." + " A larger STEPS extends it." * strict)
            return
        require(
            world.on_first(lambda: bool(saved_checkpoints(folder)) or not (folder / MODEL_FILE).exists()),
            f"{folder} has a model but no checkpoint to continue from. To go on from its weights, set "
            f"INIT={folder} and choose another folder with --out.",
        )
        logger.info(f"{folder}: {description}")
        with (
            _explaining_memory(experiment, world),
            seeded(world.device, experiment.run.seed),
            closing(Checkpoints(folder, world, experiment.execution.keep)) as checkpoints,
        ):
            progress = checkpoints.latest() or Progress()
            trainer = Trainer(experiment, world, resuming=progress.step > 0)
            if progress.step:
                checkpoints.load(progress.step, trainer.state())
                logger.info(f"Resuming from step {progress.step:,}.")
            world.on_first(lambda: files.begin(folder, effective))
            run_loop(experiment, trainer, checkpoints, progress, folder)


@contextmanager
def _explaining_memory(experiment: Experiment, world: World) -> Iterator[None]:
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
