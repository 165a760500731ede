"""The training process's end of a reader: TensorDicts, a count of corrupt samples, and a clean stop."""

import logging
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NonTensorStack, TensorDict

from cafm.data.workers import follow_parent
from cafm.errors import UsageError

Corrupt = Sequence[tuple[str, str]]  # the name of each replaced sample, and what is wrong with it

SHOWN = 10  # corrupt samples that are named in the log
SETTLED = 10_000  # a share is taken of at least this many samples, so that an unlucky start stops nothing

log = logging.getLogger(__name__)


@dataclass
class Delivery:
    """What a worker sends for one step. An error travels as a value, which keeps its message short."""

    columns: dict[str, Any]
    corrupt: Corrupt = ()
    error: str | None = None
    turn: int = 0  # how far a stream has come in its list of shards

    @classmethod
    def of(cls, columns: dict[str, Any], corrupt: Corrupt = (), turn: int = 0) -> "Delivery":
        """With tensors, which reach the parent through shared memory."""
        values = {k: v.tolist() if k == "text" else torch.as_tensor(v) for k, v in columns.items()}
        return cls(values, corrupt, turn=turn)

    def pin_memory(self) -> "Delivery":
        self.columns = {k: v if k == "text" else v.pin_memory() for k, v in self.columns.items()}
        return self

    def fields(self) -> TensorDict:
        if self.error:
            raise UsageError(self.error)
        columns = {k: NonTensorStack(*v) if k == "text" else v for k, v in self.columns.items()}
        return TensorDict(columns, batch_size=[len(columns["x"])])


class Tally:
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

    def __init__(self, deliveries: Iterator[Delivery], tally: Tally) -> None:
        self.deliveries, self.tally = deliveries, tally
        self.stop = weakref.finalize(self, _stop_workers, deliveries)

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> TensorDict:
        delivery = self.receive()
        self.tally.add(len(delivery.columns.get("x", ())), delivery.corrupt)
        return delivery.fields()

    def receive(self) -> Delivery:
        return next(self.deliveries)

    def state(self) -> Any:
        return None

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


def _stop_workers(deliveries: Any) -> None:
    """Torch stops a stuck worker with SIGTERM, which ours ignore; Python would then wait for it at exit."""
    if workers := getattr(deliveries, "_workers", None):
        deliveries._shutdown_workers()
        for worker in workers:
            worker.kill()
            worker.join()
