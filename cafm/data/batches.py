"""Collates samples, sends batches from the workers to the training process, and stops the workers."""

import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import _utils, get_worker_info

from cafm.data.records import Record
from cafm.data.samples import Decoder, Sample
from cafm.data.workers import init_worker
from cafm.utils.errors import Unreadable, UsageError, require

Corrupt = list[tuple[str, str]]  # the name of each replaced sample, and what is wrong with it

ATTEMPTS = 100  # at replacing one corrupt sample
MAX_LOGGED = 10  # corrupt samples that are named in the log
MIN_READ = 10_000  # a share is taken of at least this many samples, so that an unlucky start stops nothing
GRACE_S = 1  # for all workers together to end by themselves, before they are killed

log = logging.getLogger(__name__)


class WorkerBatch(NamedTuple):
    """What a worker sends for one step. An error travels as a value, which keeps its message short."""

    tensors: dict[str, Tensor]
    texts: Sequence[str] = ()
    corrupt: Sequence[tuple[str, str]] = ()
    error: str | None = None
    turn: int = 0  # how far a stream has come in its list of shards
    marks: Sequence[tuple[str, int]] = ()  # of the shards that it has read since its last batch

    def fields(self) -> TensorDict:
        """Return the batch as the training loop gets it, or raise the worker's error."""
        if self.error:
            raise UsageError(self.error)
        captions = {"text": NonTensorStack(*self.texts)} if self.texts else {}
        return TensorDict({**self.tensors, **captions}, batch_size=[len(self.tensors["x"])])


def collate(samples: Sequence[Sample]) -> WorkerBatch:
    """Stack samples into a batch, and pad their captions' features to one length."""
    tensors = {"x": torch.from_numpy(np.array([sample.x for sample in samples]))}
    if samples[0].label is not None:
        tensors["label"] = torch.tensor([sample.label for sample in samples])
    if features := [sample.features for sample in samples if sample.features is not None]:
        tensors["features"] = pad_sequence(features, batch_first=True)
        tensors["tokens"] = torch.tensor([len(tokens) for tokens in features])
    further = [sample.fields for sample in samples if sample.fields]
    for name in further[0] if further else ():
        tensors[name] = torch.from_numpy(np.array([values[name] for values in further]))
    return WorkerBatch(tensors, [sample.text for sample in samples if sample.text is not None])


def first_readable(records: Iterable[Record], decoder: Decoder, corrupt: Corrupt) -> Sample:
    """Decode the first of the records that is not corrupt, and add those before it to `corrupt`."""
    for record in islice(records, ATTEMPTS):
        try:
            return decoder(record)
        except Unreadable as error:
            corrupt.append((record.name, str(error)))
    require(corrupt, "The stream was stopped by an earlier error.")
    name, reason = corrupt[-1]
    raise UsageError(f"{ATTEMPTS} samples in a row are corrupt; the last was {name}: {reason}.")


def load_batch(read: Callable[[Corrupt], Sequence[Sample]]) -> WorkerBatch:
    """Collate what `read` returns, which lists the corrupt samples that it meets. Failures become messages."""
    corrupt: Corrupt = []
    in_worker = get_worker_info() is not None
    try:
        batch = collate(read(corrupt))
        if in_worker:  # torch would do this in a thread, where a failure loses the batch and hangs the parent
            for tensor in batch.tensors.values():
                tensor.share_memory_()
    except UsageError as error:
        batch = WorkerBatch({}, error=error.message)
    except Exception as error:
        if not in_worker:
            raise
        batch = WorkerBatch({}, error=_worker_failure(error))
    return batch._replace(corrupt=corrupt)


def _worker_failure(error: Exception) -> str:
    return (
        f"A process that reads the data failed ({type(error).__name__}: {error}). If memory or /dev/shm ran "
        "out, lower Shards.workers; with 0, the training process reads the data itself."
    )


class CorruptionCounter:
    """Counts corrupt samples, and stops the run when they exceed a share of those read."""

    def __init__(self, max_share: float, count: int | None) -> None:
        self.max_share, self.count = max_share, count
        self.read = self.replaced = 0
        self.names: set[str] = set()

    def add(self, read: int, corrupt: Sequence[tuple[str, str]] = ()) -> None:
        """Count `read` more samples, and the corrupt ones that were met on the way."""
        self.read += read
        for name, reason in corrupt:
            if name not in self.names and len(self.names) < MAX_LOGGED:
                log.error(
                    "Leaving out the corrupt sample %s: %s.", name, reason
                )  # errors are shown on every rank
            self.names.add(name)
            self.replaced += 1
            among = max(self.read, MIN_READ)
            # Where the size of an epoch is known, a sample that comes again counts only once.
            share = len(self.names) / min(among, self.count) if self.count else self.replaced / among
            if share > self.max_share:
                raise UsageError(
                    f"More than {100 * self.max_share:g}% of the samples are corrupt; the last was {name}: "
                    f"{reason}. Pack the data again, or raise Shards.max_corrupt."
                )

    def report(self) -> None:
        """Log the total, if any samples were corrupt."""
        if self.names:
            log.error("Corrupt samples left out: %d, met %d times.", len(self.names), self.replaced)


class Feed(Iterator[TensorDict]):
    """Implements `Batches` on top of a loader's iterator of `WorkerBatch`es."""

    def __init__(self, iterator: Iterator[WorkerBatch], corruption: CorruptionCounter) -> None:
        self.iterator, self.corruption = iterator, corruption
        self.position: Any = None  # after the last batch that was returned
        self.broken = False
        self.stop = weakref.finalize(self, _stop_workers, iterator)
        self.has_workers = _take_over_workers(iterator)

    def __next__(self) -> TensorDict:
        require(not self.broken, "These batches were stopped by an error. Open them again from their state.")
        self.broken = True  # an exception may lose a batch, and going on would then skip it
        try:
            batch = next(self.iterator)
        except (RuntimeError, OSError, EOFError) as error:  # the ways in which torch meets a dead worker
            if not self.has_workers:
                raise
            raise UsageError(_worker_failure(error)) from error
        self.corruption.add(len(batch.tensors.get("x", ())), batch.corrupt)
        fields = batch.fields()
        # No call may follow this line, because Python runs signal handlers at calls.
        self.position, self.broken = self.position_after(batch), False
        return fields

    def position_after(self, batch: WorkerBatch) -> Any:
        """Return what `state` gives once this batch has been served. Indexed data needs only the step."""
        return None

    def state(self) -> Any:
        return self.position

    def close(self) -> None:
        if self.stop.alive:
            self.stop()
            self.corruption.report()


def loader_options(workers: int) -> dict[str, Any]:
    """Return the arguments for a loader whose data set yields whole batches."""
    return {
        "batch_size": None,
        "num_workers": workers,
        "worker_init_fn": init_worker,
        "generator": torch.Generator(),  # otherwise a loader draws from the global one
        "pin_memory": torch.cuda.is_initialized(),
    }


def _take_over_workers(iterator: Any) -> bool:
    """Make torch report a dead worker in `next`, not in mid-step. Return whether there are workers."""
    if not getattr(iterator, "_worker_pids_set", False):
        return False
    _utils.signal_handling._remove_worker_pids(id(iterator))
    iterator._worker_pids_set = False
    return True


def _stop_workers(iterator: Any) -> None:
    """Stop the workers within `GRACE_S`. Torch would wait 5 s for each, and send a SIGTERM that they ignore."""
    if workers := getattr(iterator, "_workers", None):
        usual = _utils.MP_STATUS_CHECK_INTERVAL
        _utils.MP_STATUS_CHECK_INTERVAL = GRACE_S / len(workers)
        try:
            iterator._shutdown_workers()
        finally:
            _utils.MP_STATUS_CHECK_INTERVAL = usual
            for worker in workers:
                worker.kill()
                worker.join(GRACE_S)  # one that waits for a hung disk does not even die
