"""Trains a study's runs, each after the one that it starts from, and small ones side by side."""

import gc
import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import gin

from cafm.core.registry import components
from cafm.parallel.world import World
from cafm.studies.plan import Job, Plan
from cafm.studies.worker import Task, Worker
from cafm.training.costs import step_work
from cafm.training.experiment import Experiment
from cafm.training.interrupts import StopRequests
from cafm.utils.errors import Diverged
from cafm.utils.threads import available_threads, set_by_user, sharing_threads, thread_count

MAX_PROCESSES = 4  # unless the user asks for more; each needs its own copy of torch in memory
MIN_STEPS = 2000  # below this, starting a process takes longer than it saves
logger = logging.getLogger(__name__)


def process_count(plan: Plan, unfinished: Sequence[Experiment], world: World) -> int:
    """Choose how many runs to train at once. Only runs on a CPU that leave cores idle gain from more than one."""
    if world.size > 1 or world.device.type != "cpu" or not all(map(_is_importable, unfinished)):
        return 1
    parents = {job.parent.name for job in plan.jobs if job.parent}
    independent = min(len(unfinished), len(plan.jobs) - len(parents))
    if plan.study.workers:
        return max(1, min(plan.study.workers, independent))
    if set_by_user() or sum(experiment.run.steps for experiment in unfinished) < MIN_STEPS:
        return 1
    threads = max(thread_count(step_work(experiment, 1)) for experiment in unfinished)
    return min(available_threads() // threads, independent, MAX_PROCESSES)


def _is_importable(experiment: Experiment) -> bool:
    """Whether another process can build the run. It cannot if a script or a notebook defines a part."""
    config, known = experiment.usage.effective(), components()
    parts = (known[name].cls if name in known else gin.get_configurable(name) for name in config.references)
    return all(part.__module__.startswith("cafm.") or part.__module__ in config.imports for part in parts)


class Scheduler:
    """Hands a study's runs to processes. This one trains runs itself, and a thread feeds each further one."""

    def __init__(self, jobs: list[Job], task_of: Callable[[Job], Task], folder: Path, world: World) -> None:
        """`task_of` is called for each run once its parent has finished."""
        self.waiting, self.total = list(jobs), len(jobs)
        self.task_of, self.folder, self.world = task_of, folder, world
        self.outcomes: dict[str, str | None] = {}  # of the runs that have ended: why one failed, or None
        self.errors: list[BaseException] = []  # that end the study
        self.changed = threading.Condition()

    def train_all(self, processes: int) -> dict[str, str | None]:
        """Train every run. Return for each None if it finished, or else that it or its parent diverged."""
        workers = [Worker(processes) for _ in range(processes - 1)]
        threads = [threading.Thread(target=self._feed, args=[worker], daemon=True) for worker in workers]
        try:
            job = self._take()  # the first is ours, since the workers are still starting
            for thread in threads:
                thread.start()
            with sharing_threads(processes):
                while job:
                    self._train(job)
                    gc.collect()  # FSDP's hooks tie a run's parameters into cycles, which would outlast it
                    with StopRequests(self.world) as stop:
                        job = self._take(stop)
        except BaseException as error:
            self._end(error)
        finally:
            for worker in workers:
                worker.stop()
            for thread, worker in zip(threads, workers, strict=True):
                if thread.is_alive():
                    thread.join()
                worker.join()
        if self.errors:
            raise self.errors[0]
        return self.outcomes

    def _feed(self, worker: Worker) -> None:
        try:
            while job := self._take():
                self._train(job, worker)
        except BaseException as error:
            self._end(error)

    def _end(self, error: BaseException) -> None:
        with self.changed:
            self.errors.append(error)
            self.changed.notify_all()

    def _take(self, stop: StopRequests | None = None) -> Job | None:
        """Wait for a run whose parent has finished. Return None when the study is over."""
        with self.changed:
            while not self.errors and len(self.outcomes) < self.total:
                if stop and stop.pending():
                    raise stop.error()
                for job in list(self.waiting):
                    if job.parent and job.parent.name not in self.outcomes:
                        continue
                    self.waiting.remove(job)
                    if not job.parent or self.outcomes[job.parent.name] is None:
                        return job
                    self.outcomes[job.name] = f"not run: {job.parent.name} diverged"
                self.changed.wait(timeout=0.1)
        return None

    def _train(self, job: Job, worker: Worker | None = None) -> None:
        outcome = None
        try:
            if worker:
                worker.train(self.task_of(job), self.folder / job.name)
            else:
                self.task_of(job)(self.world)
        except Diverged as error:
            logger.warning(f"{job.name}: {error.message}")
            outcome = "diverged"
        with self.changed:
            self.outcomes[job.name] = outcome
            self.changed.notify_all()
