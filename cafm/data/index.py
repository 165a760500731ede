"""Random access to local shards through each sample's offsets."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from io import BytesIO
from pathlib import Path
from typing import IO, TypeVar

import numpy as np
from tqdm import tqdm

from cafm.data.cache import cached, file_version
from cafm.data.checksums import HEADER_BYTES, Checksum, check_checksum, stated_checksum
from cafm.data.images import Unreadable
from cafm.data.locate import open_shard
from cafm.data.manifest import Shard
from cafm.data.records import (
    PAYLOADS,
    Record,
    Scattered,
    adjacent_records,
    gathered_records,
    is_usable,
    usable,
)
from cafm.data.samples import has_caption, label_of, measured_size, stated_size
from cafm.data.tars import END, naming_damage, read_members
from cafm.utils.errors import UsageError, require
from cafm.utils.urls import shown

WHOLE_BYTES = 256 << 20  # data sets up to this size are read in full for their checksums
# A range of bytes in a shard. A sample has several if its files lie apart. A missing label is -1.
SPAN = np.dtype([("start", "<i8"), ("end", "<i8"), ("label", "<i4"), ("captioned", "?"), ("first", "?")])
CHECKSUM_BYTES = 32

T = TypeVar("T")

log = logging.getLogger(__name__)


class Index:
    """The samples of all shards, numbered in stored order. Compressed ones can be read only `in_memory`.

    With `verify`, even large shards are read in full, so that any damage shows in their checksums.
    """

    def __init__(self, shards: Sequence[Shard], in_memory: bool = False, verify: bool = False) -> None:
        self.shards = shards
        self.contents = [_whole(shard) for shard in shards] if in_memory else []
        self.versions = [file_version(Path(shard.name).stat()) for shard in shards]
        self.abridged = not verify and sum(size for size, _, _ in self.versions) > WHOLE_BYTES
        scans = self._for_all(self._scan)
        self.checksums = [scan[:CHECKSUM_BYTES].hex() for scan in scans]
        tables = [np.frombuffer(scan, SPAN, offset=CHECKSUM_BYTES) for scan in scans]
        self.counts = np.array([np.count_nonzero(table["first"]) for table in tables])
        self.firsts = np.cumsum(self.counts) - self.counts
        self.spans = np.concatenate(tables)
        # Sample n has the spans from bounds[n] to bounds[n + 1].
        self.bounds = np.append(np.flatnonzero(self.spans["first"]), len(self.spans))
        for shard, checksum, count in zip(shards, self.checksums, self.counts, strict=True):
            check_checksum(shard, checksum)
            check_count(shard, count)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, number: int) -> Record:
        which = int(self.firsts.searchsorted(number, side="right")) - 1
        name = self.shards[which].name
        spans = self.spans[self.bounds[number] : self.bounds[number + 1]].tolist()
        data = b"".join([*(self._read(which, start, end) for start, end, *_ in spans), END])
        files = list(read_members(BytesIO(data), name))
        if not files or not all(map(is_usable, files)):
            raise _changed(name)
        return Record.of(files, name)

    def sizes(self) -> np.ndarray:
        """Each image's height and width, as (samples, 2); zeros for an unreadable one."""
        return np.frombuffer(b"".join(self._for_all(self._measure)), "<i4").reshape(-1, 2)

    @property
    def classes(self) -> int:
        return int(self.spans["label"].max(initial=-1)) + 1

    @property
    def labels(self) -> set[int]:
        """The class numbers that occur."""
        return set(np.unique(self.spans["label"]).tolist()) - {-1}

    @property
    def captioned(self) -> bool:
        return bool(self.spans["captioned"].any())

    @property
    def stored_bytes(self) -> int:
        return int((self.spans["end"] - self.spans["start"]).sum())

    def _for_all(self, compute: Callable[[int], bytes]) -> list[bytes]:
        # Each rank starts elsewhere, and then finds the others' work in the cache.
        numbers = list(range(len(self.shards)))
        first = len(numbers) * int(os.environ.get("RANK", 0)) // int(os.environ.get("WORLD_SIZE", 1))
        turn, quiet = numbers[first:] + numbers[:first], not log.isEnabledFor(logging.INFO)
        bar = tqdm(turn, "indexing", unit="shard", delay=2, leave=False, disable=quiet)
        results = {which: self._cached(which, compute) for which in bar}
        return [results[which] for which in numbers]

    def _cached(self, which: int, compute: Callable[[int], bytes]) -> bytes:
        place = str(Path(self.shards[which].name).resolve())
        return cached((compute.__name__, place, self.versions[which], self.abridged), lambda: compute(which))

    def _open(self, which: int) -> AbstractContextManager[IO[bytes]]:
        return BytesIO(self.contents[which]) if self.contents else open_shard(self.shards[which])

    def _scan(self, which: int) -> bytes:
        """The shard's checksum, followed by its spans."""
        name = self.shards[which].name
        with self._open(which) as file, naming_damage(name):
            stated = stated_checksum(file.read(HEADER_BYTES))
            samples, computed = describe_samples(file, name, _spans, self.abridged)
        checksum = stated if stated and self.abridged else computed
        return (
            bytes.fromhex(checksum) + np.array([span for spans in samples for span in spans], SPAN).tobytes()
        )

    def _measure(self, which: int) -> bytes:
        """An image is read only if its sample does not state its size."""
        with self._open(which) as file:
            name = self.shards[which].name
            stated, _ = describe_samples(file, name, lambda r: _unless_corrupt(stated_size, r), abridged=True)
        numbered = enumerate(stated, self.firsts[which])
        sizes = [size or _unless_corrupt(measured_size, self[n]) or (0, 0) for n, size in numbered]
        return np.array(sizes, "<i4").tobytes()

    def _read(self, which: int, start: int, end: int) -> bytes:
        if self.contents:
            return self.contents[which][start:end]
        name = self.shards[which].name
        try:
            with open(name, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs as much as the read)
                if (version := file_version(os.fstat(file.fileno()))) != self.versions[which]:
                    self._require_same_content(which, version)
                file.seek(start)
                return file.read(end - start)
        except OSError as error:
            raise UsageError(f"The shard {name} can no longer be read: {error.strerror}.") from error

    def _require_same_content(self, which: int, version: tuple[int, int, int]) -> None:
        """A shard that was only touched, or copied again, stops no run."""
        earlier, self.versions[which] = self.versions[which], version
        if self._cached(which, self._scan)[:CHECKSUM_BYTES].hex() != self.checksums[which]:
            self.versions[which] = earlier
            raise _changed(self.shards[which].name)


def describe_samples(
    file: IO[bytes], name: str, describe: Callable[[Record], T], abridged: bool
) -> tuple[list[T], str]:
    """`describe` of each sample, which may lack its image's content, and the checksum of all that was read."""

    def attempt(records: Callable[..., Iterator[Record]], with_images: bool) -> tuple[list[T], str]:
        file.seek(0)
        checksum = Checksum()
        files = checksum.adding(usable(read_members(file, name, abridged), name))
        if not with_images:
            files = (f._replace(data=b"") if f.extension in PAYLOADS else f for f in files)
        return [describe(record) for record in records(files, name)], str(checksum)

    try:
        return attempt(adjacent_records, with_images=True)
    except Scattered:
        return attempt(gathered_records, with_images=False)


def check_count(shard: Shard, count: int) -> None:
    name = shown(shard.name)
    require(count, f"The shard {name} holds no images (jpg, png, webp…) or .npy arrays.")
    require(
        shard.count in (None, count),
        f"The shard {name} has {count} samples, but its manifest says {shard.count}. Copy it again.",
    )


def _spans(record: Record) -> list[tuple[int, int, int, bool, bool]]:
    ranges: list[list[int]] = []
    for start, end in sorted((file.start, file.end) for file in record.files.values()):
        if ranges and ranges[-1][1] == start:
            ranges[-1][1] = end
        else:
            ranges.append([start, end])
    label, captioned = _unless_corrupt(label_of, record), has_caption(record)
    label = -1 if label is None else label
    return [(start, end, label, captioned, n == 0) for n, (start, end) in enumerate(ranges)]


def _unless_corrupt(find: Callable[[Record], T], record: Record) -> T | None:
    try:
        return find(record)
    except Unreadable:  # counted when the sample is read
        return None


def _whole(shard: Shard) -> bytes:
    with open_shard(shard) as file:
        return file.read()


def _changed(name: str) -> UsageError:
    return UsageError(f"The shard {name} changed after it was opened. Start again.")
