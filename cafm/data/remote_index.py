"""Random access to remote shards through byte ranges, in the same order as on a local disk."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from cafm.data.digest import stream_identities
from cafm.data.index import CACHE_FOLDER, Index, ShardIndex, is_large, map_shards
from cafm.data.local_index import LocalShardIndex
from cafm.data.manifest import Shard
from cafm.data.records import Record
from cafm.data.storage.background import map_in_threads
from cafm.data.storage.cache import RemoteShard, ShardCache
from cafm.data.storage.download import copy_remote
from cafm.data.storage.pieces import Piece, fetch_pieces
from cafm.data.storage.routes import Routes
from cafm.data.stored_index import Scan, stored_scans
from cafm.utils.errors import UsageError
from cafm.utils.files import CacheEntry
from cafm.utils.urls import is_remote, shown

SCAN_THREADS = 4
CHUNK_BYTES = 64 << 20  # of samples that are fetched together

Place = tuple[ShardIndex, int]  # a sample's shard, and its number there


class RemoteIndex(Index):
    """The samples of shards of which some or all are remote. Small data is downloaded whole, into memory."""

    def __init__(self, shards: Sequence[Shard], cache: ShardCache | None) -> None:
        remote = [shard for shard in shards if is_remote(shard.name)]
        identify = partial(RemoteShard.of, for_copies=cache is not None)
        identities = dict(zip(remote, map_in_threads(identify, remote), strict=True))
        sizes = [identity.size or 0 for identity in identities.values()]
        sizes += [Path(shard.name).stat().st_size for shard in shards if shard not in identities]
        self.large, self.cache = is_large(sizes), cache
        if cache:
            cache.mark_used(identities.values())
        stored = _stored_scans(identities) if self.large else {}

        def opened(shard: Shard) -> ShardIndex:
            if shard in identities:
                return RemoteShardIndex(shard, identities[shard], self.large, cache, stored.pop(shard, None))
            return LocalShardIndex(shard, self.large)

        super().__init__(map_shards(opened, shards, partial(map_in_threads, threads=SCAN_THREADS)))

    def records(self, numbers: Iterable[int]) -> Iterator[Record]:
        return _records(map(self.find, numbers)) if self.large else super().records(numbers)

    def fill_cache(self) -> None:
        """Download the shards for which the cache has room. A failure is left for the reading to report."""
        with suppress(UsageError):
            for shard in self.shards:
                if (
                    self.cache
                    and isinstance(shard, RemoteShardIndex)
                    and (copy := self.cache.fetch(shard.remote))
                ):
                    copy.close()


class RemoteShardIndex(ShardIndex):
    """A shard on a server. Every sample is verified, so one of a replaced or damaged shard is never served."""

    def __init__(
        self, shard: Shard, remote: RemoteShard, large: bool, cache: ShardCache | None, stored: bytes | None
    ) -> None:
        self.shard, self.remote, self.cache, self.large = shard, remote, cache, large
        self.content: bytes | None = None
        found = Scan.parse(self._cached("remote", lambda: stored or self._scan()) if large else self._scan())
        self.crcs = found.crcs
        super().__init__(shard, found.checksum, found.spans)

    def __getitem__(self, number: int) -> Record:
        if self.content:
            return self.parse(self.content[start:end] for start, end in self.ranges(number))
        return next(self.records([number]))

    def records(self, numbers: Iterable[int]) -> Iterator[Record]:
        return super().records(numbers) if self.content else _records((self, number) for number in numbers)

    def from_cache(self, numbers: Iterable[int]) -> dict[int, list[bytes]]:
        """Return the bytes of these samples by their numbers, or nothing if the shard has no sound copy."""
        copy = self.cache.open(self.remote) if self.cache else None
        if not self.cache or not copy:
            return {}
        with copy, suppress(OSError):
            found = {n: [_read(copy, start, end) for start, end in self.ranges(n)] for n in sorted(numbers)}
            if all(self.is_sound(number, parts) for number, parts in found.items()):
                return found
        self.cache.discard(self.remote)
        return {}

    def is_sound(self, number: int, parts: Sequence[bytes]) -> bool:
        """Whether these are the bytes that the sample had when the shard was indexed."""
        return (
            list(map(zlib.crc32, parts)) == self.crcs[self.bounds[number] : self.bounds[number + 1]].tolist()
        )

    def _cached(self, purpose: str, compute: Callable[[], bytes]) -> bytes:
        if not self.remote.key:
            return compute()
        entry = _entry(self.remote, purpose)
        return entry.load() or entry.store(compute())

    def _scan(self) -> bytes:
        """Download and scan the shard. A damaged copy in the cache is downloaded again."""
        if self.cache and (copy := self.cache.fetch(self.remote)):
            with copy, suppress(UsageError):
                return self._scan_of(copy)
            self.cache.discard(self.remote)
        with TemporaryFile() if self.large else BytesIO() as file:
            copy_remote(self.remote.address, file, self.remote.size)
            return self._scan_of(file)

    def _scan_of(self, file: IO[bytes]) -> bytes:
        # Hashed as on a disk, so that the data's digest is the same. A manifest's checksum is verified in full.
        found = Scan.of(file, shown(self.shard.name), ends_only=self.large and not self.shard.checksum)
        self.shard.check_checksum(found.checksum)
        if not self.large:
            file.seek(0)
            self.content = file.read()
        return found.to_bytes()


def fetch(places: Iterable[Place], routes: Routes) -> dict[Place, list[bytes]]:
    """Fetch and verify the bytes of those samples that are remote, from the cache where it has them."""
    wanted: dict[RemoteShardIndex, set[int]] = defaultdict(set)
    for shard, number in places:
        if isinstance(shard, RemoteShardIndex):
            wanted[shard].add(number)
    found: dict[Place, list[bytes]] = {}
    missing: dict[tuple[RemoteShardIndex, int], list[Piece]] = {}
    for shard, numbers in wanted.items():
        if cached := shard.from_cache(numbers):
            found |= {(shard, number): parts for number, parts in cached.items()}
        else:
            missing |= {
                (shard, n): [Piece(shard.shard.name, *span) for span in shard.ranges(n)] for n in numbers
            }
    fetched = fetch_pieces([piece for pieces in missing.values() for piece in pieces], routes)
    for (shard, number), pieces in missing.items():
        found[shard, number] = [fetched[piece] for piece in pieces]
        if not shard.is_sound(number, found[shard, number]):
            raise UsageError(
                f"The shard {shard.name} was replaced or is damaged: at byte {pieces[0].start:,}, it is not as "
                "it was when it was indexed. Restore it, or start again."
            )
    return found


def record_at(place: Place, fetched: dict[Place, list[bytes]]) -> Record:
    """Return a sample, which is read now unless it has been `fetched`."""
    shard, number = place
    return shard.parse(fetched[place]) if place in fetched else shard[number]


def stored_bytes(place: Place) -> int:
    """Return the number of bytes that a sample takes in its shard."""
    shard, number = place
    return sum(end - start for start, end in shard.ranges(number))


def _records(places: Iterable[Place]) -> Iterator[Record]:
    """Yield the samples, fetched in growing chunks, since a caller may want only the first few."""
    places, limit, routes = iter(places), CHUNK_BYTES >> 6, Routes()
    while True:
        chunk, size = [], 0
        while size <= limit and (place := next(places, None)):
            chunk.append(place)
            size += stored_bytes(place)
        if not chunk:
            return
        fetched, limit = fetch(chunk, routes), min(2 * limit, CHUNK_BYTES)
        yield from (record_at(place, fetched) for place in chunk)


def _stored_scans(identities: dict[Shard, RemoteShard]) -> dict[Shard, bytes]:
    """Read the stored index of the packed shards that this machine has not indexed yet."""
    packed = [shard for shard in identities if shard.checksum]
    stream_identities(packed)  # refuses a replaced shard among those that it probes
    return stored_scans([shard for shard in packed if not _entry(identities[shard], "remote").path.exists()])


def _entry(remote: RemoteShard, purpose: str) -> CacheEntry:
    return CacheEntry(CACHE_FOLDER, f"{purpose}-{remote.key}", [])


def _read(file: IO[bytes], start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)
