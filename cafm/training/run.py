"""Trains one run in its folder: starts or branches it, resumes it, extends it, or finds it complete."""

import logging
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from cafm.config.config import Config
from cafm.parallel.lock import exclusive
from cafm.parallel.world import World
from cafm.training import folder as files
from cafm.training.branch import BRANCH, SETTING, Branch, branch_of, continuing, origin_digest, pin_init
from cafm.training.checkpoint_files import Progress
from cafm.training.checkpoints import Checkpoints
from cafm.training.costs import outline
from cafm.training.experiment import Experiment, assemble
from cafm.training.history import History
from cafm.training.inheritance import keep_inferred
from cafm.training.inputs import DATA, Inputs, identify
from cafm.training.loop import run_loop
from cafm.training.outputs import Outputs
from cafm.training.restore import restore
from cafm.training.standardizing import statistics_misfit
from cafm.training.start import fit_discriminators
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
    resuming = world.on_first(files.saved_checkpoints, folder)
    saved, location = world.on_first(files.saved_config, folder), branch_of(config)
    branch = world.on_first(Branch.find, location) if location and not resuming else None
    earlier = branch.config if branch else saved if resuming else None  # the settings that go on
    if location and earlier:
        config = continuing(config, earlier)
    elif saved:
        config = config.copy()
        keep_inferred(config, saved)
    config.require_complete()
    experiment = assemble(config, earlier, strict)
    description = outline(experiment, world.size)  # refuses a batch that the ranks cannot share
    effective, steps = experiment.usage.effective(), experiment.run.steps
    inputs = identify(experiment, effective, world)
    if branch:
        pin_init(experiment, branch.inputs, inputs)
        world.on_first(branch.check, experiment, inputs)
    elif location:
        recorded = world.on_first(Inputs.read, folder, effective)
        pin_init(experiment, recorded, inputs)
        inputs.add(BRANCH, world.on_first(origin_digest, location, recorded), str(SETTING))

    with exclusive(folder, world):
        history = world.on_first(History, folder, effective, inputs, accept)
        if world.on_first(history.is_complete, steps, bool(experiment.evaluation)):
            extensible = strict and not experiment.run.stopping
            logger.info(f"{folder} is complete." + (" A larger STEPS extends it." if extensible else ""))
            return
        world.on_first(history.make_resumable, steps, accept)
        logger.info(f"{folder}: {description}")
        with (
            _explaining_memory(experiment, world),
            seeded(world.device, experiment.run.seed),
            closing(Checkpoints(folder, world, experiment.execution.keep)) as checkpoints,
        ):
            progress = checkpoints.latest() or Progress()
            source = files.checkpoint_path(folder, progress.step) if progress.step else None
            if branch:
                progress, source = branch.begin(experiment, history.current), branch.checkpoint
            trainer = Trainer(experiment, world, resuming=source is not None)
            if source:
                restore(trainer, source, checkpoints.group)
            else:
                fit_discriminators(experiment)
            if source and not branch:
                logger.info(f"Resuming from step {progress.step:,}.")
            if DATA in history.changed:
                progress.data = []  # a position in other shards
                if misfit := statistics_misfit(experiment.usage.config, experiment.data):
                    logger.warning(misfit)
            outputs = Outputs(experiment, trainer, folder)  # may still refuse, so it comes before any change
            world.on_first(history.begin, progress.step, steps)
            if branch:
                world.on_first(branch.copy_logs, folder, effective, inputs)
            run_loop(experiment, trainer, checkpoints, progress, outputs, accept_data=DATA in accept)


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
