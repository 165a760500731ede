"""The training process's end of a reader: TensorDicts, a count of corrupt samples, and a clean stop."""

import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NonTensorStack, TensorDict
from torch.utils.data import _utils, get_worker_info

from cafm.data.workers import follow_parent
from cafm.utils.errors import UsageError, require

Corrupt = Sequence[tuple[str, str]]  # the name of each replaced sample, and what is wrong with it

SHOWN = 10  # corrupt samples that are named in the log
SETTLED = 10_000  # a share is taken of at least this many samples, so that an unlucky start stops nothing
GRACE_S = 1  # for all workers together to end by themselves, before they are killed

log = logging.getLogger(__name__)


@dataclass
class WorkerBatch:
    """What a worker sends for one step. An error travels as a value, which keeps its message short."""

    columns: dict[str, Any]
    corrupt: Corrupt = ()
    error: str | None = None
    turn: int = 0  # how far a stream has come in its list of shards

    @classmethod
    def of(cls, columns: dict[str, Any], corrupt: Corrupt = (), turn: int = 0) -> "WorkerBatch":
        """The columns as tensors, and the captions as a list."""
        values = {k: v.tolist() if k == "text" else torch.as_tensor(v) for k, v in columns.items()}
        return cls(values, corrupt, turn=turn)

    def share_memory(self) -> "WorkerBatch":
        """Torch would do this in a background thread, where a failure loses the batch and hangs the parent."""
        self.columns = {k: v if k == "text" else v.share_memory_() for k, v in self.columns.items()}
        return self

    def pin_memory(self) -> "WorkerBatch":
        self.columns = {k: v if k == "text" else v.pin_memory() for k, v in self.columns.items()}
        return self

    def fields(self) -> TensorDict:
        if self.error:
            raise UsageError(self.error)
        columns = {k: NonTensorStack(*v) if k == "text" else v for k, v in self.columns.items()}
        return TensorDict(columns, batch_size=[len(columns["x"])])


def deliver(read: Callable[[list[tuple[str, str]]], WorkerBatch]) -> WorkerBatch:
    """Call `read` with an empty list of corrupt samples. In a worker, any failure becomes a message."""
    corrupt: list[tuple[str, str]] = []
    in_worker = get_worker_info() is not None
    try:
        return read(corrupt).share_memory() if in_worker else read(corrupt)
    except UsageError as error:
        return WorkerBatch({}, corrupt, error.message)
    except Exception as error:
        if not in_worker:
            raise
        return WorkerBatch({}, corrupt, _worker_failure(error))


def _worker_failure(error: Exception) -> str:
    return (
        f"A process that reads the data failed ({type(error).__name__}: {error}). If memory or /dev/shm ran "
        "out, lower Shards.workers; with 0, the training process reads the data itself."
    )


class CorruptSamples:
    """Counts corrupt samples, and stops the run when they exceed a share of those read."""

    def __init__(self, max_share: float, count: int | None) -> None:
        self.max_share, self.count = max_share, count
        self.read = self.replaced = 0
        self.names: set[str] = set()

    def add(self, read: int, corrupt: Corrupt) -> None:
        self.read += read
        for name, reason in corrupt:
            if name not in self.names and len(self.names) < SHOWN:
                log.error("Leaving out the corrupt sample %s: %s.", name, reason)  # shown on every rank
            self.names.add(name)
            self.replaced += 1
            among = max(self.read, SETTLED)
            found, among = (len(self.names), min(among, self.count)) if self.count else (self.replaced, among)
            if found > self.max_share * among:
                raise UsageError(
                    f"More than {100 * self.max_share:g}% of the samples are corrupt; the last was {name}: "
                    f"{reason}. Pack the data again, or raise Shards.max_corrupt."
                )

    def report(self) -> None:
        if self.names:
            log.error("Corrupt samples left out: %d, met %d times.", len(self.names), self.replaced)


class Feed:
    """Meets `Batches`, for any iterator of deliveries."""

    def __init__(self, deliveries: Iterator[WorkerBatch], tally: CorruptSamples) -> None:
        self.deliveries, self.tally = deliveries, tally
        self.position: Any = None  # after the last batch that was returned
        self.broken = False
        self.stop = weakref.finalize(self, _stop_workers, deliveries)
        self.has_workers = _take_over_workers(deliveries)

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> TensorDict:
        require(not self.broken, "These batches were stopped by an error. Open them again from their state.")
        self.broken = True  # an exception may lose a batch, and going on would then skip it
        try:
            delivery = next(self.deliveries)
        except (RuntimeError, OSError, EOFError) as error:  # the ways in which torch meets a dead worker
            if not self.has_workers:
                raise
            raise UsageError(_worker_failure(error)) from error
        self.tally.add(len(delivery.columns.get("x", ())), delivery.corrupt)
        fields = delivery.fields()
        # No call may follow this line, because Python runs signal handlers at calls.
        self.position, self.broken = self.position_after(delivery), False
        return fields

    def position_after(self, delivery: WorkerBatch) -> Any:
        return None

    def state(self) -> Any:
        return self.position

    def close(self) -> None:
        if self.stop.alive:
            self.stop()
            self.tally.report()


def loader_options(workers: int) -> dict[str, Any]:
    return {
        "batch_size": None,
        "num_workers": workers,
        "worker_init_fn": follow_parent,
        "generator": torch.Generator(),  # otherwise a loader draws from the global one
        "pin_memory": torch.cuda.is_initialized(),
    }


def _take_over_workers(deliveries: Any) -> bool:
    """Whether there are workers. Torch then reports a dead one in `next`, not in the midst of a training step."""
    if not getattr(deliveries, "_worker_pids_set", False):
        return False
    _utils.signal_handling._remove_worker_pids(id(deliveries))
    deliveries._worker_pids_set = False
    return True


def _stop_workers(deliveries: Any) -> None:
    """Torch waits five seconds for each stuck worker and then sends SIGTERM, which ours ignore."""
    if workers := getattr(deliveries, "_workers", None):
        usual = _utils.MP_STATUS_CHECK_INTERVAL
        _utils.MP_STATUS_CHECK_INTERVAL = GRACE_S / len(workers)
        try:
            deliveries._shutdown_workers()
        finally:
            _utils.MP_STATUS_CHECK_INTERVAL = usual
            for worker in workers:
                worker.kill()
                worker.join(GRACE_S)  # one that waits for a hung disk does not even die
