"""Reports a run's final scores beside those of its starting weights."""

import logging
from pathlib import Path

from cafm.evaluation.reports import as_text
from cafm.evaluation.scores import Scores, differences, table
from cafm.training.folder import BEST_MODEL_FILE, BEST_SCORES_FILE, START_SCORES_FILE, read_scores

logger = logging.getLogger(__name__)


def report_scores(folder: Path, end: Scores, ranking: str | None) -> None:
    """Log the table of scores, and warn if the one named `ranking`, by default the first, has got worse."""
    name = ranking or next(iter(end.values))

    def comparable(file: str) -> Scores | None:
        scores = read_scores(folder / file)
        return scores if scores and not differences({"earlier": scores, "end": end}) else None

    start, best = comparable(START_SCORES_FILE), comparable(BEST_SCORES_FILE)
    if best and best.as_loss(name) >= end.as_loss(name):
        best = None
    rows = {"start": start, "end": end, "best": best}
    logger.info(f"{table({row: scores for row, scores in rows.items() if scores})}\n({end.summary()})")
    if start and end.as_loss(name) > start.as_loss(name):
        remedy = "Keep the starting weights, or try a lower generator/Optimizer.rate."
        if best:
            remedy = f"{folder / BEST_MODEL_FILE} is the best model that was scored."
        logger.warning(
            f"Warning: {folder} ended worse than it began: {name} went from {as_text(start[name])} to "
            f"{as_text(end[name])}. {remedy}"
        )
