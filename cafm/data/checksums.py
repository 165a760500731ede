"""A shard's checksum, and the copy of it at the shard's start, which identifies it without a full read."""

import hashlib
import json
import re
import tarfile
from collections.abc import Iterable, Iterator

from cafm.data.manifest import Shard
from cafm.data.tars import BLOCK, Member
from cafm.utils.errors import require
from cafm.utils.urls import shown

HEADER_BYTES = 2 * BLOCK


class Checksum:
    """SHA-256 of files' names, sizes and contents in order. Dates, owners and compression do not enter it."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()

    def add(self, name: str, size: int, data: bytes) -> None:
        self.hash.update(f"{name}\0{size}\0".encode())
        self.hash.update(data)

    def add_values(self, values: object) -> None:
        self.hash.update(json.dumps(values).encode())

    def adding(self, files: Iterable[Member]) -> Iterator[Member]:
        for file in files:
            self.add(file.name, file.size, file.data)
            yield file

    def __str__(self) -> str:
        return self.hash.hexdigest()


def header_with(checksum: Checksum) -> bytes:
    """The start of a shard: a comment on the whole archive, which tar programs and WebDataset pass over."""
    return tarfile.TarInfo.create_pax_global_header({"comment": f"cafm checksum {checksum}"})


def stated_checksum(start: bytes) -> str | None:
    """The checksum in a shard's first `HEADER_BYTES`, if `cafm pack` put one there."""
    found = re.match(rb"\d+ comment=cafm checksum ([0-9a-f]{64})\n", start[BLOCK:])
    return found[1].decode() if found else None


def check_checksum(shard: Shard, found: str | None) -> None:
    require(
        shard.checksum in (None, found),
        f"The shard {shown(shard.name)} does not have the checksum that its manifest gives: it was replaced or "
        "is damaged. Copy it again, or remove the folder and pack anew.",
    )
