"""Random access to local shards through each sample's offsets."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import IO

import numpy as np
from tqdm import tqdm

from cafm.data.images import Unreadable
from cafm.data.locate import open_shard
from cafm.data.manifest import Shard
from cafm.data.remote import shown
from cafm.data.samples import label_of, measured_size, stated_size
from cafm.data.tars import BLOCK, Record, read_records
from cafm.errors import UsageError, require
from cafm.files import cache_folder, replacing

VERSION = 1
START, END, LABEL = range(3)  # the columns of an index; a missing label is -1

Scanner = Callable[[IO[bytes], str], np.ndarray]  # a shard → a row for each sample

log = logging.getLogger(__name__)


class Index:
    """The samples of all shards, numbered in stored order. Compressed ones can be read only `in_memory`."""

    def __init__(self, shards: Sequence[Shard], in_memory: bool = False) -> None:
        self.shards = shards
        self.contents = [_whole(shard) for shard in shards] if in_memory else []
        tables = self._tables(scan)
        self.counts = np.array([len(table) for table in tables])
        self.firsts = np.cumsum(self.counts) - self.counts
        self.table = np.concatenate(tables)
        for shard, count in zip(shards, self.counts, strict=True):
            check_count(shard, count)

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[Record]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, number: int) -> Record:
        which = self.firsts.searchsorted(number, side="right") - 1
        name = self.shards[which].name
        start, end, _ = self.table[number].tolist()
        data = self.contents[which][start:end] if self.contents else _read(name, start, end)
        record = next(read_records(BytesIO(data + bytes(BLOCK)), name), None)
        if record is None or record.end != end - start:
            raise UsageError(f"The shard {name} changed after it was opened. Start again.")
        return record

    def sizes(self) -> np.ndarray:
        """Each image's height and width, as (samples, 2); zeros for an unreadable one."""
        return np.concatenate(self._tables(measure))

    @property
    def classes(self) -> int:
        return int(self.table[:, LABEL].max(initial=-1)) + 1

    @property
    def bytes(self) -> int:
        return int((self.table[:, END] - self.table[:, START]).sum())

    def _tables(self, scanner: Scanner) -> list[np.ndarray]:
        if self.contents:
            return [
                scanner(BytesIO(data), s.name) for s, data in zip(self.shards, self.contents, strict=True)
            ]
        return _cached_tables([Path(shard.name) for shard in self.shards], scanner)


def scan(file: IO[bytes], name: str) -> np.ndarray:
    records = read_records(file, name, skip_payloads=True)
    rows = [(r.start, r.end, _label(r)) for r in records]
    return np.array(rows, dtype=np.int64).reshape(-1, 3)


def measure(file: IO[bytes], name: str) -> np.ndarray:
    """Images are read only in a shard where some sample does not state its size."""
    sizes = [_size(record, stated_size) for record in read_records(file, name, skip_payloads=True)]
    if not all(sizes):
        file.seek(0)
        records = zip(sizes, read_records(file, name), strict=True)
        sizes = [size or _size(record, measured_size) or (0, 0) for size, record in records]
    return np.array(sizes, dtype=np.int32).reshape(-1, 2)


def check_count(shard: Shard, count: int) -> None:
    name = shown(shard.name)
    require(count, f"The shard {name} holds no images (jpg, png, webp…) or .npy arrays.")
    require(
        shard.count in (None, count),
        f"The shard {name} has {count} samples, but its manifest says {shard.count}. Copy it again.",
    )


def _cache_file(shard: Path, scanner: Scanner) -> Path:
    """Outside the data's folder, which may be read-only. A changed shard gets another file."""
    status = shard.stat()
    identity = os.fsencode(f"{shard.resolve()} {status.st_size} {status.st_mtime_ns}")
    folder = cache_folder() / f"{'index' if scanner is scan else 'sizes'}-v{VERSION}"
    return folder / f"{hashlib.sha256(identity).hexdigest()[:32]}.npy"


def _cached_table(shard: Path, scanner: Scanner) -> np.ndarray:
    cached = _cache_file(shard, scanner)
    with suppress(OSError, ValueError, EOFError):
        return np.load(cached)
    with open_shard(Shard(str(shard))) as file:
        table = scanner(file, str(shard))
    with suppress(OSError), replacing(cached) as partial:  # without a cache, each start scans again
        np.save(partial, table)
    return table


def _cached_tables(shards: list[Path], scanner: Scanner) -> list[np.ndarray]:
    # Each rank starts elsewhere, and then finds the others' work in the cache.
    first = len(shards) * int(os.environ.get("RANK", 0)) // int(os.environ.get("WORLD_SIZE", 1))
    turn = shards[first:] + shards[:first]
    quiet = not log.isEnabledFor(logging.INFO)
    tables = {
        s: _cached_table(s, scanner)
        for s in tqdm(turn, "indexing", unit="shard", delay=2, leave=False, disable=quiet)
    }
    return [tables[shard] for shard in shards]


def _whole(shard: Shard) -> bytes:
    with open_shard(shard) as file:
        return file.read()


def _label(record: Record) -> int:
    try:
        label = label_of(record)
    except Unreadable:  # counted when the sample is read
        return -1
    return -1 if label is None else label


def _size(record: Record, find: Callable[[Record], tuple[int, int] | None]) -> tuple[int, int] | None:
    try:
        return find(record)
    except Unreadable:  # counted when the sample is read
        return None


def _read(name: str, start: int, end: int) -> bytes:
    try:
        with open(name, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs as much as the read)
            file.seek(start)
            return file.read(end - start)
    except OSError as error:
        raise UsageError(f"The shard {name} can no longer be read: {error.strerror}.") from error
