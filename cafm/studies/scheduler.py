"""Trains a study's runs, each after the one that it starts from, and small ones side by side."""

import gc
import logging
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from pathlib import Path

import gin

from cafm.config.config import Config
from cafm.config.syntax import Reference, links
from cafm.core.registry import components
from cafm.parallel.world import World
from cafm.studies.plan import Job, Plan
from cafm.studies.worker import Worker
from cafm.training.costs import step_work
from cafm.training.experiment import Experiment
from cafm.training.interrupts import StopRequests, stop_requests
from cafm.training.run import train_run
from cafm.utils.errors import Diverged
from cafm.utils.threads import available_threads, set_by_user, sharing_threads, thread_count

MOST_PROCESSES = 4  # unless the user asks for more; each needs its own copy of torch in memory
FEWEST_STEPS = 2000  # below this, starting a process takes longer than it saves
logger = logging.getLogger(__name__)

Train = Callable[..., None]  # (config, folder, accept=)


def process_count(plan: Plan, unfinished: Sequence[Experiment], world: World) -> int:
    """How many runs to train at once. Only runs on a CPU that leave cores idle gain from more than one."""
    if world.size > 1 or world.device.type != "cpu" or not all(map(_can_move, unfinished)):
        return 1
    parents = {job.parent.name for job in plan.jobs if job.parent}
    independent = min(len(unfinished), len(plan.jobs) - len(parents))
    if plan.study.workers:
        return max(1, min(plan.study.workers, independent))
    if set_by_user() or sum(experiment.run.steps for experiment in unfinished) < FEWEST_STEPS:
        return 1
    threads = max(thread_count(step_work(experiment, 1)) for experiment in unfinished)
    return min(available_threads() // threads, independent, MOST_PROCESSES)


def _can_move(experiment: Experiment) -> bool:
    """Whether another process can build the run. It cannot if a script or a notebook defines a part."""
    config, known = experiment.usage.effective(), components()
    values = [binding.value for binding in config.bindings.values()]
    names = {link.name for link in links(values) if isinstance(link, Reference)}
    modules = ((known[n].cls if n in known else gin.get_configurable(n)).__module__ for n in names)
    return all(module.startswith("cafm.") or module in config.imports for module in modules)


class Scheduler:
    """This process trains runs itself. Each further process is fed by a thread from the same list of runs."""

    def __init__(
        self,
        jobs: Iterable[Job],
        start: Callable[[Job], Config],
        folder: Path,
        world: World,
        accept: Collection[str],
    ) -> None:
        """`start` gives a run's configuration once its parent has finished."""
        self.waiting, self.start, self.folder = list(jobs), start, folder
        self.world, self.accept = world, accept
        self.finished: set[str] = set()
        self.failures: dict[str, str] = {}  # by run: what its row in the table says
        self.running = 0
        self.errors: list[BaseException] = []  # that end the study
        self.changed = threading.Condition()

    def train_all(self, processes: int) -> dict[str, str]:
        """Returns the runs that did not finish because they diverged, or their parents did."""
        workers = [Worker(processes) for _ in range(processes - 1)]
        threads = [threading.Thread(target=self._feed, args=[worker], daemon=True) for worker in workers]
        try:
            job = self._take()  # the first is ours, since the workers are still starting
            for thread in threads:
                thread.start()
            with sharing_threads(processes):
                while job:
                    self._train(job, partial(train_run, world=self.world, strict=False))
                    gc.collect()  # FSDP's hooks tie a run's parameters into cycles, which would outlast it
                    with stop_requests(self.world) as stop:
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
        return self.failures

    def _feed(self, worker: Worker) -> None:
        try:
            while job := self._take():
                self._train(job, worker.train)
        except BaseException as error:
            self._end(error)

    def _end(self, error: BaseException) -> None:
        with self.changed:
            self.errors.append(error)
            self.changed.notify_all()

    def _take(self, stop: StopRequests | None = None) -> Job | None:
        """Wait for a run whose parent has finished. Returns None when the study is over."""
        with self.changed:
            while not self.errors and (self.waiting or self.running):
                if stop and stop.pending():
                    raise stop.error()
                for job in list(self.waiting):
                    if job.parent and job.parent.name in self.failures:
                        self.waiting.remove(job)
                        self.failures[job.name] = f"not run: {job.parent.name} diverged"
                    elif not job.parent or job.parent.name in self.finished:
                        self.waiting.remove(job)
                        self.running += 1
                        return job
                self.changed.wait(timeout=0.1)
        return None

    def _train(self, job: Job, train: Train) -> None:
        diverged = False
        try:
            train(self.start(job), self.folder / job.name, accept=self.accept)
        except Diverged as error:
            logger.warning(f"{job.name}: {error.message}")
            diverged = True
        with self.changed:
            if diverged:
                self.failures[job.name] = "diverged"
            else:
                self.finished.add(job.name)
            self.running -= 1
            self.changed.notify_all()
