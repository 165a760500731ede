"""Reports a run's final scores beside those of its starting weights."""

import logging
from pathlib import Path

from PIL import Image

from cafm.evaluation.reports import as_text, plot_pictures
from cafm.evaluation.scores import Scores, differences, table
from cafm.training.folder import (
    BEST_MODEL_FILE,
    BEST_SCORES_FILE,
    COMPARISON_FILE,
    START_SCORES_FILE,
    preview_path,
    read_scores,
)
from cafm.utils.files import replacing

logger = logging.getLogger(__name__)


def report_scores(folder: Path, end: Scores, ranking: str | None, is_best: bool = False) -> None:
    """Log the table of scores, and warn if the one named `ranking`, by default the first, has got worse.

    `is_best` says that the run has made its best model its result.
    """
    name = ranking or next(iter(end.values))

    def comparable(file: str) -> Scores | None:
        scores = read_scores(folder / file)
        return scores if scores and not differences({"earlier": scores, "end": end}) else None

    start, best = comparable(START_SCORES_FILE), comparable(BEST_SCORES_FILE)
    if best and best.as_loss(name) >= end.as_loss(name):
        best = None
    rows = {"start": start, "result" if is_best else "end": end, "best": best}
    logger.info(f"{table({row: scores for row, scores in rows.items() if scores})}\n({end.summary()})")
    if start and is_best and end.as_loss(name) == start.as_loss(name):
        logger.warning(f"No later model had a better {name}, so {folder} keeps its starting weights.")
    if start and end.as_loss(name) > start.as_loss(name):
        remedy = "Keep the starting weights, or try a lower generator/Optimizer.rate."
        if best:
            remedy = f"{folder / BEST_MODEL_FILE} is the best model that was scored."
        logger.warning(
            f"Warning: {folder} ended worse than it began: {name} went from {as_text(start[name])} to "
            f"{as_text(end[name])}. {remedy}"
        )


def write_comparison(folder: Path, after: Image.Image) -> None:
    """Put the preview of the run's start beside one of its result. Without INIT, a branch has none."""
    try:
        before = Image.open(preview_path(folder, 0)).convert("RGB")
    except OSError:
        return
    with replacing(folder / COMPARISON_FILE) as file:
        file.write_bytes(plot_pictures({"start": before, "result": after}))
    logger.info(f"{folder / COMPARISON_FILE} shows samples of the start and the result, from the same noise.")
