"""Reads a remote file in order, continuing where a connection broke and noticing if the file is replaced.

Stores are read through fsspec. HTTP is not, because fsspec's client drops what has arrived when a connection
breaks, cannot continue on a server without ranges, and reports a busy server as a missing file.
"""

import io
import re
import shutil
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import IO, Any, NamedTuple
from urllib.request import Request, urlopen

from cafm.data.storage.background import in_background
from cafm.data.storage.filesystems import TIMEOUT_S, call, filesystem, on_hub, quoted, read_range
from cafm.data.storage.retries import retrying
from cafm.utils.errors import require
from cafm.utils.urls import is_url, shown

BUFFER_BYTES, MAX_CHUNK_BYTES = 1 << 18, 16 << 20
# The entries of fsspec's `info` that change with a file's content, the most exact first.
VERSIONS = ("ETag", "generation", "blob_id", "xet_hash", "etag", "sha", "mtime", "last_modified", "modify")


class Status(NamedTuple):
    """What a server says about a file."""

    size: int | None
    version: str | None  # changes with the content
    ranges: bool  # whether any part of the file can be fetched


def status_of(address: str, size: int | None = None) -> Status:
    """Ask the server about a file, which must have `size` bytes if that is given."""
    with closing(retrying(address, partial(_connect, address, 0, size, ask_for_range=True))) as connection:
        return connection.status


def open_remote(
    address: str, size: int | None = None, pauses: tuple[float, ...] = (), start: int = 0
) -> "io.BufferedReader[Download]":
    """Open a remote file at the byte `start`. The file must have `size` bytes if that is given."""
    return io.BufferedReader(Download(address, size, pauses, start), BUFFER_BYTES)


def copy_remote(address: str, file: IO[bytes], size: int | None = None) -> str | None:
    """Write the whole of a remote file to `file`, and return its version."""
    with Download(address, size, (), 0) as download:
        shutil.copyfileobj(download, file, 1 << 20)
        return download.version


class Download(io.RawIOBase):
    """A remote file that is read in order. `size` is set once the server has told it."""

    def __init__(self, address: str, size: int | None, pauses: tuple[float, ...], start: int) -> None:
        self.address, self.size, self.pauses = address, size, pauses
        self.start = self.position = start
        self.version: str | None = None
        self.connection: HttpConnection | StoreConnection | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self.position == self.size:
            return 0
        # Any progress ends this call, so only failures in a row count.
        attempt = partial(self._receive, len(buffer))
        data = retrying(self.address, attempt, self.pauses, f" at byte {self.position:,}")
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _receive(self, most: int) -> bytes:
        try:
            if not self.connection:
                self.connection = _connect(self.address, self.position, self.size)
                size, version, _ = self.connection.status
                _require_unchanged(self.address, self.position == self.start or version == self.version)
                self.size, self.version = self.size if size is None else size, version
            data = self.connection.read(most)
            if not data and self.size not in (None, self.position):
                raise ConnectionError("the connection closed early")
            return data
        except Exception:
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = None


class HttpConnection:
    """One response with the file from the byte `start` on."""

    def __init__(self, url: str, start: int, ask_for_range: bool) -> None:
        headers = {"Range": f"bytes={start}-"} if start or ask_for_range else {}
        self.response = response = urlopen(Request(quoted(url), headers=headers), timeout=TIMEOUT_S)
        self.skip = 0 if response.status == 206 else start  # not every server knows ranges
        size = None if response.length is None else start - self.skip + response.length
        total = response.status == 206 and re.search(r"/([0-9]+)$", response.headers["Content-Range"] or "")
        version = response.headers["ETag"] or response.headers["Last-Modified"]
        self.status = Status(int(total[1]) if total else size, version, bool(total))

    def read(self, most: int) -> bytes:
        """Return the next bytes that have arrived, or none at the end."""
        while self.skip:
            if not (data := self.response.read(min(self.skip, 1 << 20))):
                raise ConnectionError("the connection closed early")
            self.skip -= len(data)
        return self.response.read1(most)

    def close(self) -> None:
        """Hang up."""
        self.response.close()


class StoreConnection:
    """A file in a store from the byte `start` on, fetched in growing chunks, each while the last is read."""

    def __init__(self, address: str, start: int) -> None:
        self.address, self.position, self.chunk_bytes = address, start, BUFFER_BYTES
        self.status = self._status()
        self.chunk = io.BytesIO()
        self.coming: Future[bytes] | None = None

    def read(self, most: int) -> bytes:
        """Return the next bytes, or none at the end."""
        if (data := self.chunk.read(most)) or self.position == self.status.size:
            return data
        data = self.coming.result() if self.coming else self._fetch()
        first = self.chunk_bytes == BUFFER_BYTES  # which is all that a look at the file's start needs
        self.chunk, self.position = io.BytesIO(data), self.position + len(data)
        self.chunk_bytes = min(8 * self.chunk_bytes, MAX_CHUNK_BYTES)
        self.coming = None if first or self.position == self.status.size else in_background(self._fetch)
        return self.chunk.read(most)

    def close(self) -> None:
        """Do nothing, since the file system owns the sockets."""

    def _fetch(self) -> bytes:
        fs, path = filesystem(self.address)
        end = min(self.position + self.chunk_bytes, self.status.size or 0)
        try:
            data = read_range(fs, path, self.position, end)
        except Exception:
            fs.invalidate_cache(path)  # the next try must see whether the file is still the same
            raise
        if end == self.status.size or not on_hub(self.address):
            fs.invalidate_cache(path)
            _require_unchanged(self.address, self._status() == self.status)
        if len(data) != end - self.position:
            raise ConnectionError(f"the server sent {len(data):,} bytes in place of {end - self.position:,}")
        return data

    def _status(self) -> Status:
        fs, path = filesystem(self.address)
        info = call(fs, "info", path)
        if info["type"] == "directory":
            raise FileNotFoundError("it is a folder")
        version = next((str(info[key]) for key in VERSIONS if info.get(key)), None)
        return Status(int(info["size"]), version, True)


def _connect(
    address: str, start: int, size: int | None, ask_for_range: bool = False
) -> HttpConnection | StoreConnection:
    """Open a connection to a file that must have `size` bytes, if that is given."""
    opened = (
        HttpConnection(address, start, ask_for_range) if is_url(address) else StoreConnection(address, start)
    )
    fits = size is None or opened.status.size in (None, size)
    if not fits:
        opened.close()
    require(fits, f"{shown(address)} has {opened.status.size} bytes, not {size}: it is cut or was replaced.")
    return opened


def _require_unchanged(address: str, unchanged: bool) -> None:
    require(unchanged, f"{shown(address)} changed while it was read.")
