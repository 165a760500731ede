"""Changing STEPS: a run may be extended, cut short, or taken back to where it last finished."""

import logging
from collections.abc import Collection
from pathlib import Path

from cafm.training.checkpoints import (
    finished_checkpoint,
    mark_finished,
    saved_checkpoints,
    set_aside,
    step_of,
)
from cafm.training.folder import (
    BEST_MODEL_FILE,
    BEST_SCORES_FILE,
    ELSEWHERE,
    METRICS_FILE,
    preview_path,
    read_summary,
)
from cafm.utils.errors import UsageError, require
from cafm.utils.files import copy_file

STEPS = "STEPS"
BEST_FILES = (BEST_MODEL_FILE, BEST_SCORES_FILE)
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


def keep_finished(folder: Path, step: int) -> None:
    """Before an extension: keep the last checkpoint, and in it the best model so far."""
    mark_finished(folder, step)
    if kept := finished_checkpoint(folder):
        _copy_existing(folder, kept, BEST_FILES)


def abandon(folder: Path, checkpoints: list[Path]) -> None:
    """Go back to the finished checkpoint. Later ones are renamed, and take their logs and previews with them."""
    if not (checkpoints and (finished := finished_checkpoint(folder))):
        return
    _copy_existing(folder, checkpoints[-1], (METRICS_FILE, *BEST_FILES))
    _copy_existing(finished, folder, BEST_FILES)
    last = preview_path(folder, step_of(finished))
    for preview in [path for path in last.parent.glob("step-*.png") if path > last]:
        preview.rename(checkpoints[-1] / preview.name)
    *_, newest = (set_aside(path, "abandoned") for path in checkpoints)
    logger.warning(
        f"Going back to where the run had finished. Its later steps are kept as {newest}; "
        f"to continue from them after all, rename that to {checkpoints[-1].name}."
    )


def _copy_existing(source: Path, target: Path, names: Collection[str]) -> None:
    for name in names:
        if (source / name).exists():
            copy_file(source / name, target / name)
