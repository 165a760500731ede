"""Trains a study's runs in order, then reports on them."""

import logging
from pathlib import Path

from cafm.config.config import Config
from cafm.errors import Diverged, require
from cafm.evaluation import Scores
from cafm.files import write_text
from cafm.parallel.world import World
from cafm.studies.plan import Job, Plan
from cafm.studies.report import Outcome, report
from cafm.training.folder import CONFIG_FILE, exclusive, read_summary
from cafm.training.run import train_run

logger = logging.getLogger(__name__)


def train_study(config: Config, folder: Path, world: World) -> None:
    plan = Plan(config)
    for job in plan.jobs:
        job.starting_from(None).require_complete()
    first, *_ = [experiment for _, experiment in plan.rehearse()]
    require(
        not (folder / CONFIG_FILE).exists(), f"{folder} holds a single run. Choose another folder with --out."
    )

    with exclusive(folder, world):
        failures: dict[str, str] = {}
        for job in plan.jobs:
            if job.parent and job.parent.name in failures:
                failures[job.name] = f"not run: {job.parent.name} diverged"
                continue
            world.on_first(lambda job=job: _require_same_start(job, folder))  # type: ignore[misc]
            init = str(folder / job.parent.name) if job.parent else None
            try:
                train_run(job.starting_from(init), folder / job.name, world, strict=False)
            except Diverged as error:
                logger.warning(f"{job.name}: {error.message}")
                failures[job.name] = "diverged"

        held_out: Scores | None = None
        if plan.study.held_out and (evaluation := first.run.evaluation) and evaluation.reference:
            held_out = evaluation.score_data(plan.study.held_out, world.device)

        def finish() -> None:
            outcomes = [Outcome.read(job, folder, failures.get(job.name)) for job in plan.jobs]
            report(plan.study, outcomes, held_out, first, folder, world.device)

        world.on_first(finish)


def _require_same_start(job: Job, folder: Path) -> None:
    """A run that began from a shorter form of its parent would be a stale row in the table."""
    if job.parent is None:
        return
    record = folder / job.name / "parent_steps.txt"
    steps = str((read_summary(folder / job.parent.name) or {})["steps"])
    before = record.read_text(encoding="utf-8") if record.exists() else steps
    require(
        before == steps,
        f"{record.parent} started from {job.parent.name} at step {before}, but that run has grown to {steps}. "
        "Remove the folder, or choose another study folder with --out.",
    )
    write_text(record, steps)
