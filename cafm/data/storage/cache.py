"""Local copies of remote shards, within a size limit, shared by all processes that use one cache folder."""

import logging
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from filelock import FileLock, Timeout

from cafm.data.manifest import Shard
from cafm.data.storage.download import copy_remote, status_of
from cafm.data.tars import SUFFIXES
from cafm.utils.files import cache_folder, json_digest
from cafm.utils.urls import shown

PARTIAL = ".partial"

log = logging.getLogger(__name__)


class RemoteShard(NamedTuple):
    """A shard on a server, in the version that is there now."""

    address: str
    size: int | None
    version: str | None  # as the server reports it
    key: str | None  # changes with the content. Without one, nothing about the shard may be cached

    @classmethod
    def of(cls, shard: Shard, for_copies: bool = True) -> "RemoteShard":
        """Ask the server about a shard. Unless it is to be copied, its manifest's checksum is enough."""
        packed = json_digest([shard.checksum, shard.bytes]) if shard.checksum and shard.bytes else None
        if packed and not for_copies:
            return cls(shard.name, shard.bytes, None, packed)
        size, version, _ = status_of(shard.name, shard.bytes)
        # After a shard's name, a query is an access token. Elsewhere it may choose the file: get.php?id=7.
        name = shown(shard.name) if shown(shard.name).lower().endswith(SUFFIXES) else shard.name
        key = packed or (json_digest([name, size, version]) if version else None)
        return cls(shard.name, shard.bytes or size, version, key)

    @property
    def copy_name(self) -> str | None:
        """The name of its copy. It changes with the server's file, so a copy never hides a replaced shard."""
        return json_digest([self.key, self.version]) if self.version else None


class ShardCache:
    """Keeps shards until they fill `limit` bytes. Only copies that this run has not used make room for others.

    Each epoch reads every shard, so dropping the least recently used one would drop each before its next use.
    """

    def __init__(self, limit: int) -> None:
        self.folder, self.limit, self.started = cache_folder() / "shards", limit, time.time()
        self.failed = False

    def open(self, shard: RemoteShard) -> IO[bytes] | None:
        """Open the shard's copy, if there is a whole one."""
        if shard.copy_name:
            with suppress(OSError):
                if (self.folder / shard.copy_name).stat().st_size == shard.size:
                    self.mark_used([shard])
                    return (self.folder / shard.copy_name).open("rb")
        return None

    def fetch(self, shard: RemoteShard) -> IO[bytes] | None:
        """Open the shard's copy, after downloading it if there is room and no other process is doing so."""
        if (copy := self.open(shard)) or self.failed or not shard.copy_name or not shard.size:
            return copy
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)  # the data may be private
            with self._lock(shard.copy_name).acquire(blocking=False):
                if copy := self.open(shard):
                    return copy
                self._download(shard, shard.size, self.folder / shard.copy_name)
        except Timeout:
            return None
        except (OSError, NotImplementedError) as error:  # the latter on a file system without locks
            log.warning("No more shards are cached in %s: %s.", self.folder, error)
            self.failed = True
        return self.open(shard)

    def mark_used(self, shards: Iterable[RemoteShard]) -> None:
        """Protect these shards' copies from this run's downloads."""
        now = time.time()
        for shard in shards:
            with suppress(OSError):
                if shard.copy_name:
                    os.utime(self.folder / shard.copy_name, (now, now))

    def discard(self, shard: RemoteShard) -> None:
        """Remove a copy that has turned out to be damaged."""
        with suppress(OSError):
            if shard.copy_name:
                (self.folder / shard.copy_name).unlink()

    def _download(self, shard: RemoteShard, size: int, path: Path) -> None:
        partial = path.with_suffix(PARTIAL)
        try:
            with self._lock("room"):
                for stale in (path, partial):
                    stale.unlink(missing_ok=True)
                if not self._make_room(size):
                    return
                with partial.open("wb") as file:
                    file.truncate(size)  # so that other processes count it in full
            with partial.open("r+b") as file:
                if copy_remote(shard.address, file, size) != shard.version:
                    return  # it has been replaced since it was identified
                file.flush()
                os.fsync(file.fileno())  # after a crash, a copy is whole or absent
            with self._lock("room"):  # whoever is counting must see it under one name
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _make_room(self, size: int) -> bool:
        """Remove the oldest copies of earlier runs until `size` more bytes fit, unless that cannot be enough."""
        files = {}
        for path in self.folder.glob("[!.]*"):
            with suppress(FileNotFoundError):  # a download has just failed
                if not (path.suffix == PARTIAL and self._remove_if_abandoned(path)):
                    files[path] = path.stat()
        excess = sum(status.st_size for status in files.values()) + size - self.limit
        unused = [
            path for path, status in files.items() if not path.suffix and status.st_mtime < self.started
        ]
        if excess > sum(files[path].st_size for path in unused):
            return False
        for path in sorted(unused, key=lambda path: files[path].st_mtime):
            if excess > 0:
                path.unlink(missing_ok=True)
                excess -= files[path].st_size
        return True

    def _remove_if_abandoned(self, partial: Path) -> bool:
        with suppress(Timeout), self._lock(partial.stem).acquire(blocking=False):
            partial.unlink()
            return True
        return False

    def _lock(self, name: str) -> FileLock:
        return FileLock(self.folder / ".locks" / name)
