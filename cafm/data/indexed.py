"""Batches from indexed shards. Each is a pure function of the seed and the step."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from torch.utils.data import DataLoader, Dataset, get_worker_info

from cafm.core.contracts.data import Cursor
from cafm.data.batches import ATTEMPTS, Corrupt, WorkerBatch, first_readable, load_batch, loader_options
from cafm.data.buckets import BucketOrder
from cafm.data.index import Index
from cafm.data.order import Order
from cafm.data.read_ahead import Choice, ReadAhead
from cafm.data.remote_index import RemoteIndex
from cafm.data.samples import Decoder, Sample
from cafm.utils.randomness import derive_seed

MEMORY_BYTES = 256 << 20  # data sets up to this size, both stored and decoded, are decoded only once


class IndexedBatches(Dataset):
    """This rank's batch for each step. `buckets`, if there are any, gives each sample's place in `decoders`."""

    def __init__(
        self, index: Index, decoders: Sequence[Decoder], buckets: np.ndarray | None, cursor: Cursor
    ) -> None:
        self.index, self.decoders, self.cursor = index, decoders, cursor
        self.order = Order(index.counts, cursor.seed)
        self.buckets = (
            None if buckets is None else BucketOrder(buckets, index.counts, cursor.seed, cursor.batch)
        )
        first = decoders[0]
        arrays = [
            (first.shape, first.dtype),
            *((field["shape"], field["dtype"]) for _, field in first.fields),
        ]
        decoded = len(index) * sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in arrays)
        small = max(decoded, index.stored_bytes) <= MEMORY_BYTES
        self.in_memory = small and not self.buckets and not first.features
        self.decoded: dict[int, Sample] = {}
        self.ahead: ReadAhead | None = None  # each worker starts its own

    def iterate(self, workers: int) -> Iterator[WorkerBatch]:
        """Yield the batches from the cursor's step on. Data that is kept in memory needs no workers."""
        steps = itertools.count(self.cursor.step)
        if self.in_memory:
            return map(self.__getitem__, steps)
        return iter(DataLoader(self, sampler=steps, **loader_options(workers)))

    def __getitem__(self, step: int) -> WorkerBatch:
        return load_batch(partial(self._samples, step))

    def _samples(self, step: int, corrupt: Corrupt) -> list[Sample]:
        if not self.ahead and isinstance(self.index, RemoteIndex) and self.index.large:
            worker = get_worker_info()  # the loader deals the steps out in turn
            self.ahead = ReadAhead(self.index, self._choose, step, worker.num_workers if worker else 1)
        bucket, numbers = self.ahead.take(step) if self.ahead else self._choose(step)
        return [self._sample(number, bucket, corrupt) for number in numbers]

    def _choose(self, step: int) -> Choice:
        share = self.cursor.share
        if self.buckets:
            bucket, numbers = self.buckets.take(step, share)
        else:
            bucket, numbers = 0, self.order.take(step * self.cursor.batch + share.start, len(share))
        return bucket, numbers.tolist()

    def _sample(self, number: int, bucket: int, corrupt: Corrupt) -> Sample:
        if number in self.decoded:
            return self.decoded[number]
        read = self.ahead.record if self.ahead else self.index.__getitem__
        records = map(read, self._candidates(number, bucket))
        sample = first_readable(records, self.decoders[bucket], corrupt)
        if self.in_memory:
            self.decoded[number] = sample
        return sample

    def _candidates(self, number: int, bucket: int) -> Iterator[int]:
        """Yield the sample, then its replacements, which are the same on every rank and in every epoch."""
        yield number
        for attempt in itertools.count(1):
            # A rare bucket may have no readable sample. Unlike latents, any image can be cropped to its shape.
            any_image = attempt > ATTEMPTS // 2 and self.decoders[bucket].dtype == "uint8"
            pool = self.buckets.members[bucket] if self.buckets and not any_image else range(len(self.index))
            yield pool[derive_seed(self.cursor.seed, "instead", number, attempt) % len(pool)]
