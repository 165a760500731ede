"""Random access to local shards through each sample's offsets."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from io import BytesIO
from pathlib import Path
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from cafm.data.checksums import Checksum, read_checksum
from cafm.data.locate import open_shard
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
from cafm.utils.files import CacheEntry, file_version

CACHE_FOLDER = "index-v3"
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

    def __init__(self, shards: Sequence[Shard], in_memory: bool = False) -> None:
        ends_only = sum(Path(shard.name).stat().st_size for shard in shards) > WHOLE_BYTES
        self.shards = _map_shards(lambda shard: ShardIndex(shard, ends_only, in_memory), shards)
        self.counts = np.array([len(shard) for shard in self.shards])
        self.firsts = np.cumsum(self.counts) - self.counts
        spans = np.concatenate([shard.spans for shard in self.shards])
        self.labels: set[int] = set(np.unique(spans["label"]).tolist()) - {-1}  # those that occur
        self.captioned = bool(spans["captioned"].any())
        self.stored_bytes = int((spans["end"] - spans["start"]).sum())

    def __len__(self) -> int:
        return int(self.counts.sum())

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, number: int) -> Record:
        which = int(self.firsts.searchsorted(number, side="right")) - 1
        return self.shards[which][number - int(self.firsts[which])]

    def sizes(self) -> np.ndarray:
        """Return each image's height and width, as (samples, 2); zeros for an unreadable one."""
        return np.concatenate(_map_shards(ShardIndex.sizes, self.shards))


class ShardIndex:
    """The samples of one shard. A compressed one can be scanned, but its samples are read only `in_memory`."""

    def __init__(self, shard: Shard, ends_only: bool, in_memory: bool) -> None:
        self.shard, self.ends_only, self.content = shard, ends_only, None
        self.version = file_version(Path(shard.name).stat())
        if in_memory:
            with open_shard(shard) as file:
                self.content = file.read()
        self.checksum, self.spans = self._load()
        # Sample n has the spans from bounds[n] to bounds[n + 1].
        self.bounds = np.append(np.flatnonzero(self.spans["first"]), len(self.spans))
        shard.check_checksum(self.checksum)
        shard.check_count(len(self))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, number: int) -> Record:
        spans = self.spans[self.bounds[number] : self.bounds[number + 1]].tolist()
        data = b"".join([*(self._read(start, end) for start, end, *_ in spans), END])
        files = list(read_members(BytesIO(data), self.shard.name))
        if not files or not all(map(is_usable, files)):
            raise self._changed()
        return Record.of(files, key_of(files[0]), self.shard.name)

    def sizes(self) -> np.ndarray:
        """Return each image's height and width. An image is read only if its sample does not state them."""
        return np.frombuffer(self._cached("sizes", self._measure), "<i4").reshape(-1, 2)

    def _measure(self) -> bytes:
        sizes = np.column_stack([self.spans["height"], self.spans["width"]])[self.bounds[:-1]]
        for number in np.flatnonzero(sizes[:, 0] == 0).tolist():
            sizes[number] = unless_corrupt(measured_size, self[number]) or 0
        return sizes.tobytes()

    def _load(self) -> tuple[str, np.ndarray]:
        """Return the shard's checksum and its spans."""
        scan = self._cached("ends" if self.ends_only else "whole", self._scan)
        return scan[:CHECKSUM_BYTES].hex(), np.frombuffer(scan, SPAN, offset=CHECKSUM_BYTES)

    def _cached(self, purpose: str, compute: Callable[[], bytes]) -> bytes:
        entry = CacheEntry(CACHE_FOLDER, purpose, [Path(self.shard.name).resolve()])
        return entry.load() or entry.store(compute())

    def _scan(self) -> bytes:
        try:
            return _scan(self.shard, self.ends_only, adjacent_records)
        except Scattered:
            return _scan(self.shard, self.ends_only, gathered_records)

    def _read(self, start: int, end: int) -> bytes:
        if self.content:
            return self.content[start:end]
        name = self.shard.name
        try:
            with open(name, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs as much as the read)
                if (version := file_version(os.fstat(file.fileno()))) != self.version:
                    # A shard that was only touched, or copied again, stops no run.
                    checksum, spans = self._load()
                    if checksum != self.checksum or not np.array_equal(spans, self.spans):
                        raise self._changed()
                    self.version = version
                file.seek(start)
                return file.read(end - start)
        except OSError as error:
            raise UsageError(f"The shard {name} can no longer be read: {error.strerror}.") from error

    def _changed(self) -> UsageError:
        return UsageError(f"The shard {self.shard.name} changed after it was opened. Start again.")


def _scan(shard: Shard, ends_only: bool, group: Callable[..., Iterator[Record]]) -> bytes:
    """Return a shard's checksum, followed by the spans of the samples into which `group` sorts its files."""
    with open_shard(shard) as file, reporting_damage(shard.name):
        stated = read_checksum(file) if ends_only else None
        file.seek(0)
        checksum = Checksum()
        members = _hashed(usable(read_members(file, shard.name, ends_only), shard.name), checksum)
        spans = np.fromiter(_spans(group(members, shard.name)), SPAN)
    return bytes.fromhex(stated or str(checksum)) + spans.tobytes()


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


def _map_shards(work: Callable[[A], B], shards: Sequence[A]) -> list[B]:
    """Apply `work` to each shard. Each rank starts at another, and finds the others' results in the cache."""
    first = len(shards) * int(os.environ.get("RANK", 0)) // int(os.environ.get("WORLD_SIZE", 1))
    numbers, quiet = [*range(first, len(shards)), *range(first)], not log.isEnabledFor(logging.INFO)
    bar = tqdm(numbers, "indexing", unit="shard", delay=2, leave=False, disable=quiet)
    results = {number: work(shards[number]) for number in bar}
    return [results[number] for number in range(len(shards))]
