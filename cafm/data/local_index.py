"""Random access to shards on a disk."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from cafm.data.checksums import read_checksum
from cafm.data.index import CACHE_FOLDER, CHECKSUM_BYTES, SPAN, Index, ShardIndex, is_large, map_shards, scan
from cafm.data.locate import open_shard
from cafm.data.manifest import Shard
from cafm.data.records import Record
from cafm.data.stored_index import Scan, stored_scans
from cafm.data.workers import parallel_map
from cafm.utils.errors import UsageError
from cafm.utils.files import CacheEntry, file_version


def local_index(shards: Sequence[Shard], workers: int, in_memory: bool) -> Index:
    """Index shards on a disk, or load their index from the cache.

    Large data that is new to the cache takes the index that its pack has stored, or is scanned by `workers` processes.
    """
    large = is_large(Path(shard.name).stat().st_size for shard in shards)
    if in_memory or not large:
        return Index(map_shards(partial(LocalShardIndex, ends_only=large, in_memory=in_memory), shards))
    new = [shard for shard in shards if not _entry(shard, "ends").path.exists()]
    stored = stored_scans(new)
    scanned = _scan_in_processes([shard for shard in new if shard not in stored], workers)

    def opened(shard: Shard) -> LocalShardIndex:
        return scanned.get(shard) or LocalShardIndex(shard, ends_only=True, stored=stored.pop(shard, None))

    return Index(map_shards(opened, shards))


class LocalShardIndex(ShardIndex):
    """A shard on a disk. A compressed one can be scanned, but its samples are read only `in_memory`."""

    def __init__(
        self, shard: Shard, ends_only: bool, in_memory: bool = False, stored: bytes | None = None
    ) -> None:
        self.shard, self.ends_only, self.content = shard, ends_only, None
        self.version = file_version(Path(shard.name).stat())
        if in_memory:
            with open_shard(shard) as file:
                self.content = file.read()
        super().__init__(shard, *self._load(stored))

    def __getitem__(self, number: int) -> Record:
        return self.parse(self._read(start, end) for start, end in self.ranges(number))

    def _load(self, stored: bytes | None = None) -> tuple[str, np.ndarray]:
        """Return the shard's checksum and its spans. `stored` is its entry in the pack's `index.zip`."""
        found = self._cached("ends" if self.ends_only else "whole", partial(self._scan, stored))
        return found[:CHECKSUM_BYTES].hex(), np.frombuffer(found, SPAN, offset=CHECKSUM_BYTES)

    def _cached(self, purpose: str, compute: Callable[[], bytes]) -> bytes:
        entry = _entry(self.shard, purpose)
        return entry.load() or entry.store(compute())

    def _scan(self, stored: bytes | None) -> bytes:
        with open_shard(self.shard) as file:
            if stored:
                self.shard.check_checksum(read_checksum(file))
                checksum, spans, _ = Scan.parse(stored)
            else:
                checksum, spans = scan(file, self.shard.name, self.ends_only)
        return bytes.fromhex(checksum) + spans.tobytes()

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


def _scan_in_processes(shards: Sequence[Shard], workers: int) -> dict[Shard, LocalShardIndex]:
    """Scan the shards if processes can be forked. Others would first import torch and run the user's script."""
    workers = min(workers, len(shards))
    if workers < 2 or sys.platform != "linux" or multiprocessing.current_process().daemon:
        return {}
    mapper = partial(parallel_map, workers=workers, chunk=1, context=multiprocessing.get_context("fork"))
    return dict(
        zip(shards, map_shards(partial(LocalShardIndex, ends_only=True), shards, mapper), strict=True)
    )


def _entry(shard: Shard, purpose: str) -> CacheEntry:
    return CacheEntry(CACHE_FOLDER, purpose, [Path(shard.name).resolve()])
