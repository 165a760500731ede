"""What was learnt by reading a shard, kept outside the data's folder, which may be read-only."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress

from cafm.utils.files import cache_folder, replacing

VERSION = 2


def file_version(status: os.stat_result) -> tuple[int, int, int]:
    """Changes whenever the file does. A copy can restore the time of modification, but not that of change."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def cached(key: object, compute: Callable[[], bytes]) -> bytes:
    """The result of `compute`, stored under the text of `key`. A damaged entry is computed again."""
    name = hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
    file = cache_folder() / f"index-v{VERSION}" / name
    with suppress(OSError):
        stored = file.read_bytes()
        if stored[:32] == _seal(name, stored[32:]):
            return stored[32:]
    data = compute()
    with suppress(OSError), replacing(file) as partial:  # without a cache, each start computes again
        partial.write_bytes(_seal(name, data) + data)
    return data


def _seal(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()
