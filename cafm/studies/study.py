"""Trains a study's runs and then reports on them."""

import hashlib
from collections.abc import Collection
from functools import partial
from pathlib import Path

from cafm.config.config import Config
from cafm.evaluation import Scores
from cafm.evaluation.reports import report_files
from cafm.models.files import MODEL_FILE, digest_of, read_weights
from cafm.parallel.lock import exclusive
from cafm.parallel.world import World
from cafm.studies.plan import INIT, Job, Plan
from cafm.studies.report import REPORT_FILES, Outcome, report
from cafm.studies.scheduler import Scheduler, process_count
from cafm.training.checkpoints import saved_checkpoints
from cafm.training.compatibility import keep_inferred
from cafm.training.experiment import Experiment
from cafm.training.folder import (
    CONFIG_FILE,
    ELSEWHERE,
    INPUTS_FILE,
    read_summary,
    require_same_run,
    saved_config,
)
from cafm.training.inputs import Inputs
from cafm.utils.errors import UsageError, require

_REMEDY = "Remove the runs that started from it, or choose another study folder with --out."


def train_study(config: Config, folder: Path, world: World, accept: Collection[str] = ()) -> None:
    plan = Plan(config)
    for job in plan.jobs:
        job.starting_from(None).require_complete()
    world.on_first(partial(plan.rename_signed_folders, folder))
    world.on_first(partial(_require_ours, plan, folder))
    for job in plan.jobs:
        if saved := world.on_first(partial(saved_config, folder / job.name)):
            keep_inferred(job.config, saved)
    experiments = _rehearse(plan, folder, world, accept)
    first = next(iter(experiments.values()))
    held_out = _score_held_out(plan, first, world)
    unfinished = [
        experiment
        for name, experiment in experiments.items()
        if world.on_first(partial(_finished_steps, folder / name)) != experiment.run.steps
    ]
    processes = process_count(plan, unfinished, world)
    del experiments, unfinished  # plain networks hold their weights from the start

    def start(job: Job) -> Config:
        return job.starting_from(world.on_first(partial(_start_of, job, folder, accept)))

    with exclusive(folder, world):
        failures = Scheduler(plan.jobs, start, folder, world, accept).train_all(processes)

        def finish() -> None:
            outcomes = [Outcome.read(job, folder, failures.get(job.name)) for job in plan.jobs]
            report(plan.study, outcomes, held_out, first, folder, world.device)

        world.on_first(finish)


def _require_ours(plan: Plan, folder: Path) -> None:
    require(not (folder / CONFIG_FILE).exists(), f"{folder} holds a single run. {ELSEWHERE}")
    begun = any((folder / job.name / CONFIG_FILE).exists() for job in plan.jobs)
    report_files(folder, "study", REPORT_FILES, begun).require_replaceable(REPORT_FILES, "this study")


def _rehearse(plan: Plan, folder: Path, world: World, accept: Collection[str]) -> dict[str, Experiment]:
    """Build every run and compare it with its folder, before any is changed."""
    experiments: dict[str, Experiment] = {}

    def resumed(job: Job) -> Config | None:
        """The saved configuration of a run that no longer needs the INIT from outside that it began with."""
        own = folder / job.name
        return (
            None
            if job.parent
            else world.on_first(lambda: saved_config(own) if saved_checkpoints(own) else None)
        )

    for job, experiment in plan.rehearse(resumed):
        experiments[job.name] = experiment
        if not (saved := world.on_first(partial(saved_config, folder / job.name))):
            continue
        current = experiment.usage.effective()
        if job.parent:
            current.update([saved.bindings[INIT]])
            steps = experiments[job.parent.name].run.steps
            finished = world.on_first(partial(_finished_steps, folder / job.parent.name))
            require(
                finished in (None, steps) or str(INIT) in accept,
                f"{job.parent.name} cannot change from {finished or 0:,} to {steps:,} steps, since "
                f"{folder / job.name} started from it. {_REMEDY}",
            )
        # Their content is compared when the run's turn comes.
        recorded = world.on_first(partial(Inputs.read, folder / job.name, current))
        require_same_run(folder / job.name, saved, current, recorded.location_keys(recorded.digests))
    return experiments


def _finished_steps(run: Path) -> int | None:
    summary = read_summary(run)
    return summary["steps"] if summary else None


def _score_held_out(plan: Plan, first: Experiment, world: World) -> Scores | None:
    if not (first.evaluation and (held_out := plan.study.held_out_for(first.evaluation.reference))):
        return None
    try:
        return first.evaluation.score_data(held_out, world.device)
    except UsageError as error:
        raise UsageError(
            f"Study.held_out cannot be scored against REFERENCE. Change it, or set it to None.\n({error.message})"
        ) from None


def _start_of(job: Job, folder: Path, accept: Collection[str]) -> str | None:
    """A run's INIT, which is its parent's folder."""
    if job.parent is None:
        return None
    parent, own = folder / job.parent.name, folder / job.name
    if (own / "parent.sha256").exists() and not (own / INPUTS_FILE).exists() and saved_config(own):
        _migrate_parent_record(job, parent, own, str(INIT) in accept)
    return str(parent)


def _migrate_parent_record(job: Job, parent: Path, own: Path, accepted: bool) -> None:
    """cafm 0.1.0 noted the hash of the parent's model file, where `inputs.json` now has INIT."""
    with (parent / MODEL_FILE).open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest().encode()
    require(
        accepted or (own / "parent.sha256").read_bytes() == found,
        f"{parent} has changed since {own} started from it. {_REMEDY} "
        "If its model file was only rebuilt from its checkpoint, add --accept INIT.",
    )
    inputs = Inputs.read(own, job.config)
    inputs.add(str(INIT), digest_of(read_weights(parent)), "Run.init")
    inputs.write(own)
