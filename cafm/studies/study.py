"""Trains a study's runs and then reports on them."""

import hashlib
import math
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cafm.config.config import Config
from cafm.evaluation import Scores
from cafm.evaluation.cache import digest
from cafm.evaluation.identity import identity_of
from cafm.evaluation.reports import report_files
from cafm.models.files import MODEL_FILE, digest_of, read_weights
from cafm.models.load import load
from cafm.parallel.lock import exclusive
from cafm.parallel.world import World
from cafm.studies.plan import INIT, Job, Plan
from cafm.studies.report import REPORT_FILES, Outcome, report
from cafm.studies.scheduler import Scheduler, process_count
from cafm.studies.sweep import load_or_score
from cafm.studies.worker import Task
from cafm.training import folder as files
from cafm.training.experiment import Experiment
from cafm.training.inheritance import keep_inferred
from cafm.training.inputs import Inputs
from cafm.training.run import train_run
from cafm.utils.errors import UsageError, require
from cafm.utils.threads import threads_for

_REMEDY = "Remove the runs that started from it, or choose another study folder with --out."


class _SavedRun(NamedTuple):
    config: Config
    inputs: Inputs
    has_checkpoint: bool
    summary: dict[str, Any] | None

    def has_ended(self, steps: int) -> bool:
        """Whether it has finished, and would not go on under STEPS = `steps`."""
        return self.summary is not None and files.has_ended(self.summary, steps)


def train_study(config: Config, folder: Path, world: World, accept: Collection[str] = ()) -> None:
    """Train or resume every run of a study, each in its own subfolder, and write the study's report."""
    plan = Plan(config)
    for job in plan.jobs:
        job.starting_from(None).require_complete()
    saved = world.on_first(_saved_runs, plan, folder)
    experiments = _rehearse(plan, folder, saved, accept)
    first = next(iter(experiments.values()))
    judge = next((experiments[job.name] for job in plan.jobs if job.trial == plan.study.scored_like), first)
    require(
        judge.evaluation or not plan.study.scored_like, "Study.scored_like names a run without a REFERENCE."
    )
    held_out = _score_held_out(plan, judge, world)
    unfinished = [
        e for name, e in experiments.items() if name not in saved or not saved[name].has_ended(e.run.steps)
    ]
    processes = process_count(plan, unfinished, world)
    del experiments, unfinished  # plain networks hold their weights from the start

    def task_of(job: Job) -> Task:
        init = str(folder / job.parent.name) if job.parent else None
        if init and job.link == INIT:
            world.on_first(_migrate_parent_record, job, Path(init), folder / job.name, str(INIT) in accept)
        return partial(train_run, job.starting_from(init), folder / job.name, strict=False, accept=accept)

    with exclusive(folder, world):
        failures = Scheduler(plan.jobs, task_of, folder, world).train_all(processes)
        others = [
            job for job in plan.jobs if job.trial != plan.study.scored_like and not failures.get(job.name)
        ]
        rescored = {
            job.name: _score_as(judge, folder / job.name, world) for job in others if plan.study.scored_like
        }

        def finish() -> None:
            outcomes = [
                Outcome.read(job, folder, failures.get(job.name), rescored.get(job.name)) for job in plan.jobs
            ]
            report(plan.study, outcomes, held_out, first, folder, world.device)

        world.on_first(finish)


def _saved_runs(plan: Plan, folder: Path) -> dict[str, _SavedRun]:
    """Read the runs that the study's folder already holds, and refuse a folder that holds something else."""
    plan.rename_signed_folders(folder)
    require(not (folder / files.CONFIG_FILE).exists(), f"{folder} holds a single run. {files.ELSEWHERE}")
    begun = any((folder / job.name / files.CONFIG_FILE).exists() for job in plan.jobs)
    report_files(folder, "study", REPORT_FILES, begun).require_replaceable(REPORT_FILES, "this study")
    saved = {}
    for job in plan.jobs:
        if config := files.saved_config(run := folder / job.name):
            inputs, summary = Inputs.read(run, job.config), files.read_summary(run)
            saved[job.name] = _SavedRun(config, inputs, bool(files.saved_checkpoints(run)), summary)
    return saved


def _rehearse(
    plan: Plan, folder: Path, saved: dict[str, _SavedRun], accept: Collection[str]
) -> dict[str, Experiment]:
    """Build every run and compare it with its folder, before any is changed."""
    resumed = {}  # the runs that no longer need the INIT from outside that they began with
    for job in plan.jobs:
        if run := saved.get(job.name):
            keep_inferred(job.config, run.config)
            if run.has_checkpoint and not job.parent:
                resumed[job.name] = run.config
    experiments = {}
    for job, experiment in plan.rehearse(resumed):
        experiments[job.name] = experiment
        if not (run := saved.get(job.name)):
            continue
        current = experiment.usage.effective()
        if job.parent:
            current.update(run.config.bindings[key] for key in {INIT, job.link} if key in run.config.bindings)
            steps = experiments[job.parent.name].run.steps
            parent = saved.get(job.parent.name)
            finished = (
                parent.summary["steps"] if parent and parent.summary and not parent.has_ended(steps) else None
            )
            require(
                finished is None or str(job.link) in accept,
                f"{job.parent.name} cannot change from {finished or 0:,} to {steps:,} steps, since "
                f"{folder / job.name} started from it. {_REMEDY}",
            )
        moved = run.inputs.location_keys(run.inputs.digests)  # their content is compared at the run's turn
        files.require_same_run(folder / job.name, run.config, current, moved)
    return experiments


def _score_as(judge: Experiment, run: Path, world: World) -> Scores | None:
    """Score a finished run's model with the evaluation of `judge`. The scores are kept in its folder, and reused."""
    if not (judge.evaluation and world.on_first(files.read_summary, run)):
        return None
    model = load(run)
    identity = identity_of(model)
    key = digest(*identity, judge.evaluation.prepare(model.to(world.device)))[:12]
    with threads_for(math.inf):
        return load_or_score(model, judge.evaluation, run / f"scores-{key}.json", world)


def _score_held_out(plan: Plan, first: Experiment, world: World) -> Scores | None:
    if not (first.evaluation and (held_out := plan.study.held_out_for(first.evaluation.reference))):
        return None
    try:
        return first.evaluation.score_data(held_out, world.device, arrays=first.data.arrays)
    except UsageError as error:
        raise UsageError(
            f"Study.held_out cannot be scored against REFERENCE. Change it, or set it to None.\n({error.message})"
        ) from None


def _migrate_parent_record(job: Job, parent: Path, own: Path, accepted: bool) -> None:
    """Turn the hash of the parent's model file, which cafm 0.1.0 noted, into INIT's entry in `inputs.json`."""
    if (
        not (own / "parent.sha256").exists()
        or (own / files.INPUTS_FILE).exists()
        or not files.saved_config(own)
    ):
        return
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
