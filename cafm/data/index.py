"""Random access to shards through each sample's offsets."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from io import BytesIO
from typing import IO, TypeVar

import numpy as np
from tqdm import tqdm

from cafm.data.checksums import Checksum, read_checksum
from cafm.data.manifest import Shard
from cafm.data.records import (
    PAYLOADS,
    Record,
    Scattered,
    adjacent_records,
    gathered_records,
    is_usable,
    key_of,
    usable,
)
from cafm.data.samples import has_caption, label_of, measured_size, stated_size, unless_corrupt
from cafm.data.tars import END, Member, read_members, reporting_damage
from cafm.utils.errors import UsageError
from cafm.utils.urls import shown

CACHE_FOLDER = "index-v4"
WHOLE_BYTES = 256 << 20  # data sets up to this size are read in full for their checksums
CHECKSUM_BYTES = 32
# A range of bytes in a shard. A sample has several if its files lie apart, and the first describes it.
# A missing label is -1, and the height and width are 0 unless the sample's JSON states them.
SPAN = np.dtype("<i8, <i8, ?, <i4, ?, <i4, <i4")
SPAN.names = ("start", "end", "first", "label", "captioned", "height", "width")

A = TypeVar("A")
B = TypeVar("B")

log = logging.getLogger(__name__)


class Index:
    """The samples of all shards, numbered in stored order."""

    def __init__(self, shards: Sequence["ShardIndex"]) -> None:
        self.shards = shards
        self.counts = np.array([len(shard) for shard in self.shards])
        self.firsts = np.cumsum(self.counts) - self.counts
        spans = np.concatenate([shard.spans for shard in self.shards])
        self.labels: set[int] = set(np.unique(spans["label"]).tolist()) - {-1}  # those that occur
        self.captioned = bool(spans["captioned"].any())
        self.stored_bytes = int((spans["end"] - spans["start"]).sum())

    def __len__(self) -> int:
        return int(self.counts.sum())

    def __iter__(self) -> Iterator[Record]:
        return self.records(range(len(self)))

    def __getitem__(self, number: int) -> Record:
        shard, place = self.find(number)
        return shard[place]

    def find(self, number: int) -> tuple["ShardIndex", int]:
        """Return a sample's shard, and its number within that."""
        which = int(self.firsts.searchsorted(number, side="right")) - 1
        return self.shards[which], number - int(self.firsts[which])

    def records(self, numbers: Iterable[int]) -> Iterator[Record]:
        """Yield the samples with these numbers."""
        return map(self.__getitem__, numbers)

    def sizes(self) -> np.ndarray:
        """Return each image's height and width, as (samples, 2); zeros for an unreadable one."""
        return np.concatenate(map_shards(ShardIndex.sizes, self.shards))


def is_large(sizes: Iterable[int]) -> bool:
    """Whether shards of these sizes are too much to read in full whenever a run starts."""
    return sum(sizes) > WHOLE_BYTES


class ShardIndex(ABC):
    """The samples of one shard."""

    def __init__(self, shard: Shard, checksum: str, spans: np.ndarray) -> None:
        self.shard, self.name, self.checksum, self.spans = shard, shown(shard.name), checksum, spans
        # Sample n has the spans from bounds[n] to bounds[n + 1].
        self.bounds = np.append(np.flatnonzero(spans["first"]), len(spans))
        shard.check_checksum(checksum)
        shard.check_count(len(self))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @abstractmethod
    def __getitem__(self, number: int) -> Record:
        """Read one sample."""

    def ranges(self, number: int) -> list[tuple[int, int]]:
        """Return the start and the end of each of a sample's spans."""
        return [span[:2] for span in self.spans[self.bounds[number] : self.bounds[number + 1]].tolist()]

    def parse(self, parts: Iterable[bytes]) -> Record:
        """Make a sample of the bytes in its spans."""
        files = list(read_members(BytesIO(b"".join([*parts, END])), self.name))
        if not files or not all(map(is_usable, files)):
            raise self._changed()
        return Record.of(files, key_of(files[0]), self.name)

    def records(self, numbers: Iterable[int]) -> Iterator[Record]:
        """Yield the samples with these numbers."""
        return map(self.__getitem__, numbers)

    def sizes(self) -> np.ndarray:
        """Return each image's height and width. An image is read only if its sample does not state them."""
        return np.frombuffer(self._cached("sizes", self._measure), "<i4").reshape(-1, 2)

    def _measure(self) -> bytes:
        sizes = np.column_stack([self.spans["height"], self.spans["width"]])[self.bounds[:-1]]
        unknown = np.flatnonzero(sizes[:, 0] == 0).tolist()
        for number, record in zip(unknown, self.records(unknown), strict=True):
            sizes[number] = unless_corrupt(measured_size, record) or 0
        return sizes.tobytes()

    @abstractmethod
    def _cached(self, purpose: str, compute: Callable[[], bytes]) -> bytes:
        """Return what `compute` gives for this version of the shard."""

    def _changed(self) -> UsageError:
        return UsageError(f"The shard {self.name} changed after it was opened. Start again.")


def scan(file: IO[bytes], name: str, ends_only: bool) -> tuple[str, np.ndarray]:
    """Return a shard's checksum and the spans of its samples. `ends_only` skips the middle of large files."""
    try:
        return _scan(file, name, ends_only, adjacent_records)
    except Scattered:
        return _scan(file, name, ends_only, gathered_records)


def _scan(
    file: IO[bytes], name: str, ends_only: bool, group: Callable[..., Iterator[Record]]
) -> tuple[str, np.ndarray]:
    with reporting_damage(name):
        file.seek(0)
        stated = read_checksum(file) if ends_only else None
        file.seek(0)
        checksum = Checksum()
        members = _hashed(usable(read_members(file, name, ends_only), name), checksum)
        spans = np.fromiter(_spans(group(members, name)), SPAN)
    return stated or str(checksum), spans


def _hashed(members: Iterable[Member], checksum: Checksum) -> Iterator[Member]:
    """Add each file to the checksum, and then free the content of images and arrays."""
    for member in members:
        checksum.add(member.name, member.size, member.data)
        if member.extension in PAYLOADS:
            member.data = b""
        yield member


def _spans(records: Iterable[Record]) -> Iterator[tuple[int, int, bool, int, bool, int, int]]:
    """Yield the rows of the index, with a sample's neighbouring files joined into one span."""
    for record in records:
        label, size = unless_corrupt(label_of, record), stated_size(record) or (0, 0)
        description = (-1 if label is None else label, has_caption(record), *size)
        first, *others = record.files.values()
        start, end = first.start, first.end
        for file in others:
            if file.start != end:
                yield start, end, start == first.start, *description
                start = file.start
            end = file.end
        yield start, end, start == first.start, *description


def map_shards(
    work: Callable[[A], B], shards: Sequence[A], mapper: Callable[..., Iterable[B]] = map
) -> list[B]:
    """Apply `work` to each shard. Each rank starts at another, and finds the others' results in the cache."""
    first = len(shards) * int(os.environ.get("RANK", 0)) // int(os.environ.get("WORLD_SIZE", 1))
    done = mapper(work, [*shards[first:], *shards[:first]])
    quiet = not log.isEnabledFor(logging.INFO)
    results = list(tqdm(done, "indexing", len(shards), unit="shard", delay=2, leave=False, disable=quiet))
    return results[len(shards) - first :] + results[: len(shards) - first]
