"""Batches from shards that are read from start to end, such as compressed ones.

Each epoch's shards are shuffled and the epochs joined into one endless list, which is dealt out to the
readers (one per worker of each rank) in turn. A reader shuffles what it reads in blocks.
"""

import itertools
import logging
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from cafm.core.contracts.data import Cursor
from cafm.data.batches import (
    Corrupt,
    CorruptionCounter,
    Feed,
    WorkerBatch,
    first_readable,
    load_batch,
    loader_options,
)
from cafm.data.checksums import HEADER_BYTES, Checksum, read_checksum
from cafm.data.locate import open_shard
from cafm.data.manifest import Shard
from cafm.data.marks import Mark, Marks, marking
from cafm.data.order import permutation
from cafm.data.records import Record, adjacent_records, usable
from cafm.data.samples import Decoder, Sample, label_of, unless_corrupt
from cafm.data.storage.cache import ShardCache
from cafm.data.tars import Member, read_members
from cafm.utils.errors import UsageError, require
from cafm.utils.urls import shown

BLOCK_SAMPLES, BLOCK_BYTES = 4096, 256 << 20  # a block ends at either
SORTED_RUN = 64  # neighbours that share a class on average, beyond which shards count as sorted by class

log = logging.getLogger(__name__)


def stream_files(shard: Shard, cache: ShardCache | None = None) -> Iterator[Member]:
    """Yield every file of a shard. Another shard in its place is noticed at the start, and damage at the end."""
    name = shown(shard.name)
    try:
        with open_shard(shard, cache) as file:
            if shard.checksum is None:
                yield from read_members(file, name)
                return
            shard.check_checksum(read_checksum(file))
            checksum = Checksum()
            for member in read_members(file, name, start=HEADER_BYTES):
                checksum.add(member.name, member.size, member.data)
                yield member
            shard.check_checksum(str(checksum))
    except OSError as error:
        raise UsageError(f"The shard {name} cannot be read: {error.strerror or error}.") from error


def stream_records(shard: Shard, cache: ShardCache | None = None) -> Iterator[Record]:
    """Yield every sample of a shard, and check their number at the end."""
    name, count = shown(shard.name), 0
    for record in adjacent_records(usable(stream_files(shard, cache), name), name):
        count += 1
        yield record
    shard.check_count(count)


class Place(NamedTuple):
    """Where a reader continues: in the block that starts at a sample of a shard, after `served` samples."""

    turn: int  # in the endless list of shards
    sample: int = 0
    served: int = 0


class StreamFeed(Feed):
    """The batches of a stream, with a state from which a run resumes."""

    def __init__(
        self,
        shards: Sequence[Shard],
        decoder: Decoder,
        cursor: Cursor,
        workers: int,
        corruption: CorruptionCounter,
        cache: ShardCache | None,
    ) -> None:
        states = [state for state in cursor.saved if state]
        saved = states[cursor.rank] if len(states) == cursor.ranks else None
        self.workers = saved["workers"] if saved else min(workers, max(1, len(shards) // cursor.ranks))
        turn = saved["turn"] if saved else max((state["turn"] + 1 for state in states), default=0)
        if states and not saved:
            log.warning("The number of ranks has changed, so the rest of each half-read shard is skipped.")
        elif cursor.step and not states:
            log.warning("The run read its data by index, but now streams it, so a new epoch begins.")
        self.marks = Marks(shards, [state.get("marks", {}) for state in states], cursor)
        with warnings.catch_warnings(action="ignore"):  # torchdata calls a function that torch deprecates
            stream = Stream(shards, decoder, cursor, turn, cache)
            self.loader = StatefulDataLoader(stream, **loader_options(self.workers))
        if saved:
            self.loader.load_state_dict(saved["loader"])
        super().__init__(iter(self.loader), corruption)
        self.position = self._position_at(turn)

    def position_after(self, batch: WorkerBatch) -> dict[str, Any]:
        self.marks.compare(batch.marks)
        return self._position_at(max(self.position["turn"], batch.turn))

    def _position_at(self, turn: int) -> dict[str, Any]:
        # The loader keeps its workers' places up to date by itself, so this waits for none of them.
        loader = self.loader.state_dict()
        return {"workers": self.workers, "turn": turn, "loader": loader, "marks": self.marks.own}


@dataclass
class Stream(IterableDataset):
    """The data set of the stateful loader, which gives each worker its own `Reader`."""

    shards: Sequence[Shard]
    decoder: Decoder
    cursor: Cursor
    first_turn: int
    cache: ShardCache | None

    def __iter__(self) -> "Reader":
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        return Reader(self, number * self.cursor.ranks + self.cursor.rank, workers * self.cursor.ranks)


class Reader(Iterator[WorkerBatch]):
    """One worker's batches. The stateful loader saves and restores its place."""

    def __init__(self, stream: Stream, number: int, readers: int) -> None:
        self.stream, self.number, self.readers = stream, number, readers
        self.sharing = len(stream.shards) < readers  # then all read every shard, and deal out its samples
        self.marks: list[Mark] = []  # that the next batch takes along
        self.load_state_dict({"place": [stream.first_turn + (0 if self.sharing else number)]})

    def state_dict(self) -> dict[str, Any]:
        return {"place": list(self.place)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.place = Place(*state["place"])
        self.records = self._advancing(self.place)

    def __next__(self) -> WorkerBatch:
        batch, marks = load_batch(self._samples), tuple(self.marks)
        self.marks.clear()
        return batch._replace(turn=self.place.turn, marks=marks)

    def _samples(self, corrupt: Corrupt) -> list[Sample]:
        return [first_readable(self.records, self.stream.decoder, corrupt) for _ in self.stream.cursor.share]

    def _advancing(self, start: Place) -> Iterator[Record]:
        """Yield the records from `start` on, and keep `place` just after the last one."""
        for place, record in itertools.islice(self._shuffled(start), start.served, None):
            self.place = place
            yield record

    def _shuffled(self, start: Place) -> Iterator[tuple[Place, Record]]:
        """Yield each record with the place after it. One block is read while the one before is served."""
        ready: deque[tuple[Place, Record]] = deque()
        block: list[Record] = []
        size, per_epoch = 0, len(self.stream.shards)
        for place, record in self._in_order(start):
            new_epoch = place.turn // per_epoch != start.turn // per_epoch
            if block and (new_epoch or len(block) == BLOCK_SAMPLES or size >= BLOCK_BYTES):
                if start.sample == 0 and start.turn < self.readers and not new_epoch:
                    self._require_mixed(block)
                while ready:
                    yield ready.popleft()
                order = permutation(len(block), self.stream.cursor.seed, "block", self.number, *start[:2])
                ready = deque((start._replace(served=n), block[i]) for n, i in enumerate(order, 1))
                block, size = [], 0
            if not block:
                start = place
            block.append(record)
            size += record.size
            if ready:
                yield ready.popleft()

    def _require_mixed(self, block: Sequence[Record]) -> None:
        """Refuse shards that are sorted by class, which blocks cannot mix. Those of `cafm pack` never are."""
        if self.stream.decoder.classes < 2 or self.stream.shards[0].count is not None:
            return
        labels = [label for record in block if (label := unless_corrupt(label_of, record)) is not None]
        runs = sum(1 for _ in itertools.groupby(labels))
        require(
            len(labels) <= runs * SORTED_RUN,
            f"{block[0].shard} is sorted by class, so the batches of a stream would each hold few classes. "
            "Run `cafm pack` on the shards, or read them as uncompressed local tars.",
        )

    def _in_order(self, start: Place) -> Iterator[tuple[Place, Record]]:
        """Yield this reader's records in stored order, each with its place."""
        shards = self.stream.shards
        for turn in itertools.count(start.turn, 1 if self.sharing else self.readers):
            epoch, position = divmod(turn, len(shards))
            number = int(permutation(len(shards), self.stream.cursor.seed, "shards", epoch)[position])
            records = stream_records(shards[number], self.stream.cache)
            if not shards[number].checksum:
                records = marking(records, number, self.marks)
            for sample, record in enumerate(records):
                mine = not self.sharing or (epoch + sample) % self.readers == self.number
                if mine and (turn, sample) >= start[:2]:
                    yield Place(turn, sample), record
