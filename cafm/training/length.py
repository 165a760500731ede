"""Changing STEPS: a run may be extended, cut short, or taken back to where it last finished."""

import logging
from collections.abc import Collection
from pathlib import Path

from cafm.training.checkpoints import finished_checkpoint, saved_checkpoints, set_aside, step_of
from cafm.training.folder import ELSEWHERE, METRICS_FILE, read_summary
from cafm.utils.errors import UsageError, require
from cafm.utils.files import copy_file

STEPS = "STEPS"
logger = logging.getLogger(__name__)


def checkpoints_past(folder: Path, steps: int, accept: Collection[str]) -> list[Path]:
    """The checkpoints that a run must abandon to end at `steps`. Refuses unless that undoes an extension."""
    saved, finished = saved_checkpoints(folder), finished_checkpoint(folder)
    if not saved or step_of(saved[-1]) <= steps:
        return []
    reached = f"{folder} has reached step {step_of(saved[-1]):,}, so STEPS = {steps:,} is too few."
    if finished is None or step_of(finished) > steps:
        raise UsageError(f"{reached} Raise STEPS. {ELSEWHERE}")
    require(
        STEPS in accept or not read_summary(folder),
        f"{reached} To take it back to step {step_of(finished):,}, where it had finished before, add --accept STEPS.",
    )
    return [path for path in saved if step_of(path) > step_of(finished)]


def abandon(folder: Path, checkpoints: list[Path]) -> None:
    """Rename checkpoints so that the run no longer sees them. Nothing is deleted."""
    if not checkpoints:
        return
    if (folder / METRICS_FILE).exists():
        copy_file(folder / METRICS_FILE, checkpoints[-1] / METRICS_FILE)
    *_, newest = (set_aside(path, "abandoned") for path in checkpoints)
    logger.warning(
        f"Going back to where the run had finished. Its later steps are kept as {newest}; "
        f"to continue from them after all, rename that to {checkpoints[-1].name}."
    )
