"""Changes of STEPS: a run may be extended, cut short, or taken back to where it last finished."""

import logging
from collections.abc import Collection
from pathlib import Path

from cafm.training import folder as files
from cafm.utils.errors import UsageError, require
from cafm.utils.files import copy_file

logger = logging.getLogger(__name__)


def keep_finished(folder: Path, step: int) -> None:
    """Mark the checkpoint of `step` and copy the best model into it, so that an extension can be undone."""
    for path in files.saved_checkpoints(folder):
        if _step_of(path) == step:
            (path / files.FINISHED).touch()
            _copy_existing(folder, path, files.BEST_FILES)
        else:
            (path / files.FINISHED).unlink(missing_ok=True)


def rewind(folder: Path, steps: int, accept: Collection[str]) -> None:
    """Take a run that is past `steps` back to where it last finished, or refuse if that is past `steps` too.

    Later checkpoints are renamed, and take their logs and previews with them.
    """
    saved, finished = files.saved_checkpoints(folder), files.finished_checkpoint(folder)
    if not saved or _step_of(saved[-1]) <= steps:
        return
    newest = saved[-1]
    reached = f"{folder} has reached step {_step_of(newest):,}, so STEPS = {steps:,} is too few."
    if finished is None or _step_of(finished) > steps:
        raise UsageError(f"{reached} Raise STEPS. {files.ELSEWHERE}")
    remedy = (
        f"To take it back to step {_step_of(finished):,}, where it had finished before, add --accept STEPS."
    )
    require("STEPS" in accept or not files.read_summary(folder), f"{reached} {remedy}")

    _copy_existing(folder, newest, (files.METRICS_FILE, *files.BEST_FILES))
    _copy_existing(finished, folder, files.BEST_FILES)
    last = files.preview_path(folder, _step_of(finished))
    for preview in [path for path in last.parent.glob("step-*.png") if path > last]:
        preview.rename(newest / preview.name)
    renamed = files.set_aside([path for path in saved if path > finished], "abandoned")
    logger.warning(
        f"Going back to where the run had finished. Its later steps are kept as {renamed[-1]}; "
        f"to continue from them after all, rename that to {newest.name}."
    )


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _copy_existing(source: Path, target: Path, names: Collection[str]) -> None:
    for name in names:
        if (source / name).exists():
            copy_file(source / name, target / name)
