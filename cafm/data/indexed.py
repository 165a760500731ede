"""Batches from indexed shards. Each is a pure function of the seed and the step."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from torch.utils.data import DataLoader, Dataset

from cafm.core.contracts.data import Cursor
from cafm.data.batches import CorruptSamples, Feed, WorkerBatch, deliver, loader_options
from cafm.data.buckets import BucketOrder
from cafm.data.images import Unreadable
from cafm.data.index import Index
from cafm.data.order import Order
from cafm.data.samples import ATTEMPTS, Decoder, Sample, collate, too_many_in_a_row
from cafm.utils.randomness import derive_seed

MEMORY_BYTES = 256 << 20  # data sets up to this size, both stored and decoded, are decoded only once


def indexed_batches(
    index: Index, decoder: Decoder, cursor: Cursor, workers: int, tally: CorruptSamples
) -> Feed:
    decoded = len(index) * math.prod(decoder.shape) * np.dtype(decoder.dtype).itemsize
    if max(decoded, index.stored_bytes) <= MEMORY_BYTES and not decoder.features:
        steps = RememberedSteps(index, decoder, cursor)
        return Feed(map(steps.__getitem__, itertools.count(cursor.step)), tally)
    return _from_workers(Steps(index, decoder, cursor), workers, tally)


def bucketed_batches(
    index: Index,
    decoders: Sequence[Decoder],
    buckets: np.ndarray,
    cursor: Cursor,
    workers: int,
    tally: CorruptSamples,
) -> Feed:
    return _from_workers(BucketSteps(index, decoders, buckets, cursor), workers, tally)


def _from_workers(steps: "Steps", workers: int, tally: CorruptSamples) -> Feed:
    loader = DataLoader(steps, sampler=itertools.count(steps.cursor.step), **loader_options(workers))
    return Feed(iter(loader), tally)


class Steps(Dataset):
    """This rank's batch for each step."""

    def __init__(self, index: Index, decoder: Decoder, cursor: Cursor) -> None:
        self.index, self.decoder, self.cursor = index, decoder, cursor
        self.order = Order(index.counts, cursor.seed)

    def __getitem__(self, step: int) -> WorkerBatch:
        return deliver(lambda corrupt: WorkerBatch.of(self.gather(self.choose(step), corrupt), corrupt))

    def choose(self, step: int) -> np.ndarray:
        share = self.cursor.share
        return self.order.take(step * self.cursor.batch + share.start, len(share))

    def gather(self, numbers: np.ndarray, corrupt: list[tuple[str, str]]) -> dict[str, np.ndarray]:
        return collate([self._sample(number, corrupt) for number in numbers.tolist()])

    def stand_ins(self, attempt: int) -> range | np.ndarray:
        """The samples that may replace a corrupt one."""
        return range(len(self.index))

    def _sample(self, number: int, corrupt: list[tuple[str, str]]) -> Sample:
        for candidate in self._candidates(number):
            record = self.index[candidate]
            try:
                return self.decoder(record)
            except Unreadable as error:
                corrupt.append((record.name, str(error)))
        raise too_many_in_a_row(*corrupt[-1])

    def _candidates(self, number: int) -> Iterator[int]:
        """The sample, then its stand-ins, which are the same on every rank and in every epoch."""
        yield number
        for attempt in range(1, ATTEMPTS):
            pool = self.stand_ins(attempt)
            yield pool[derive_seed(self.cursor.seed, "instead", number, attempt) % len(pool)]


class BucketSteps(Steps):
    """`buckets` gives each sample's place in `decoders`."""

    def __init__(
        self, index: Index, decoders: Sequence[Decoder], buckets: np.ndarray, cursor: Cursor
    ) -> None:
        super().__init__(index, decoders[0], cursor)
        self.decoders, self.turns = decoders, BucketOrder(buckets, index.counts, cursor.seed, cursor.batch)

    def choose(self, step: int) -> np.ndarray:
        self.bucket, numbers = self.turns.take(step, self.cursor.share)
        self.decoder = self.decoders[self.bucket]
        return numbers

    def stand_ins(self, attempt: int) -> range | np.ndarray:
        """A rare shape may have no sound sample. Unlike latents, any image can be cropped to it."""
        any_image = attempt > ATTEMPTS // 2 and self.decoder.dtype == "uint8"
        return super().stand_ins(attempt) if any_image else self.turns.members[self.bucket]


class RememberedSteps(Steps):
    """The same batches, decoding each sample only when it is first needed."""

    def __init__(self, index: Index, decoder: Decoder, cursor: Cursor) -> None:
        super().__init__(index, decoder, cursor)
        self.missing = np.ones(len(index), dtype=bool)
        self.columns: dict[str, np.ndarray] = {}

    def gather(self, numbers: np.ndarray, corrupt: list[tuple[str, str]]) -> dict[str, np.ndarray]:
        new = numbers[self.missing[numbers]]
        if len(new):
            new = np.unique(new)
            for name, values in super().gather(new, corrupt).items():
                if name not in self.columns:
                    self.columns[name] = np.empty((len(self.index), *values.shape[1:]), values.dtype)
                self.columns[name][new] = values
            self.missing[new] = False
        return {name: column.take(numbers, axis=0) for name, column in self.columns.items()}
