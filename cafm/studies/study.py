"""Trains a study's runs and then reports on them."""

import hashlib
from functools import partial
from pathlib import Path

from cafm.config.config import Config
from cafm.errors import UsageError, require
from cafm.evaluation import Scores
from cafm.evaluation.reports import report_files
from cafm.files import write_text
from cafm.parallel.lock import exclusive
from cafm.parallel.world import World
from cafm.studies.plan import INIT, Job, Plan
from cafm.studies.report import REPORT_FILES, Outcome, report
from cafm.studies.scheduler import Scheduler, process_count
from cafm.training.checkpoints import saved_checkpoints
from cafm.training.compatibility import keep_inferred
from cafm.training.experiment import Experiment
from cafm.training.folder import CONFIG_FILE, ELSEWHERE, read_summary, require_same_run, saved_config
from cafm.weights.files import MODEL_FILE

_REMEDY = "Remove the runs that started from it, or choose another study folder with --out."


def train_study(config: Config, folder: Path, world: World) -> None:
    plan = Plan(config)
    for job in plan.jobs:
        job.starting_from(None).require_complete()
    world.on_first(partial(plan.rename_signed_folders, folder))
    world.on_first(partial(_require_ours, plan, folder))
    for job in plan.jobs:
        if saved := world.on_first(partial(saved_config, folder / job.name)):
            keep_inferred(job.config, saved)
    experiments = _rehearse(plan, folder, world)
    first = next(iter(experiments.values()))
    held_out = _score_held_out(plan, first, world)
    unfinished = [
        experiment
        for name, experiment in experiments.items()
        if not world.on_first(partial(read_summary, folder / name))
    ]
    processes = process_count(plan, unfinished, world)
    del experiments, unfinished  # plain networks hold their weights from the start

    def start(job: Job) -> Config:
        return job.starting_from(world.on_first(partial(_start_of, job, folder)))

    with exclusive(folder, world):
        failures = Scheduler(plan.jobs, start, folder, world).train_all(processes)

        def finish() -> None:
            outcomes = [Outcome.read(job, folder, failures.get(job.name)) for job in plan.jobs]
            report(plan.study, outcomes, held_out, first, folder, world.device)

        world.on_first(finish)


def _require_ours(plan: Plan, folder: Path) -> None:
    require(not (folder / CONFIG_FILE).exists(), f"{folder} holds a single run. {ELSEWHERE}")
    begun = any((folder / job.name / CONFIG_FILE).exists() for job in plan.jobs)
    report_files(folder, "study", REPORT_FILES, begun).require_replaceable(REPORT_FILES, "this study")


def _rehearse(plan: Plan, folder: Path, world: World) -> dict[str, Experiment]:
    """Build every run and compare it with its folder, before any is changed."""
    experiments: dict[str, Experiment] = {}
    for job, experiment in plan.rehearse():
        experiments[job.name] = experiment
        if not (saved := world.on_first(partial(saved_config, folder / job.name))):
            continue
        current = experiment.usage.effective()
        if job.parent:
            current.update([saved.bindings[INIT]])
            steps = experiments[job.parent.name].run.steps
            finished = world.on_first(partial(read_summary, folder / job.parent.name))
            if finished and finished["steps"] < steps:
                raise UsageError(
                    f"{job.parent.name} cannot grow from {finished['steps']:,} to {steps:,} steps, since "
                    f"{folder / job.name} started from it. {_REMEDY}"
                )
        require_same_run(folder / job.name, saved, current)
    return experiments


def _score_held_out(plan: Plan, first: Experiment, world: World) -> Scores | None:
    if not (first.evaluation and (held_out := plan.study.held_out_for(first.evaluation.reference))):
        return None
    try:
        return first.evaluation.score_data(held_out, world.device)
    except UsageError as error:
        raise UsageError(
            f"Study.held_out cannot be scored against REFERENCE. Change it, or set it to None.\n({error.message})"
        ) from None


def _start_of(job: Job, folder: Path) -> str | None:
    """A run's INIT. One that began from other weights than its parent's would be a stale row in the table."""
    if job.parent is None:
        return None
    parent, own = folder / job.parent.name, folder / job.name
    with (parent / MODEL_FILE).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    saved, record = saved_config(own), own / "parent.sha256"
    if saved and record.exists():
        require(
            record.read_text(encoding="ascii") == digest,
            f"{parent} has changed since {own} started from it. {_REMEDY}",
        )
    write_text(record, digest)
    # Resuming does not read INIT, so a study may move.
    return saved.bindings[INIT].value if saved and saved_checkpoints(own) else str(parent)
