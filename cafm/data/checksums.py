"""A shard's checksum, and the copy of it at the shard's start, which identifies it without a full read."""

import hashlib
import json
import re
import tarfile
from typing import IO

from cafm.data.tars import BLOCK

HEADER_BYTES = 2 * BLOCK


class Checksum:
    """SHA-256 of files' names, sizes and contents in order. Dates, owners and compression do not enter it."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()

    def add(self, name: str, size: int, data: bytes) -> None:
        """Add one file."""
        self.hash.update(f"{name}\0{size}\0".encode())
        self.hash.update(data)

    def add_values(self, values: object) -> None:
        """Add JSON values."""
        self.hash.update(json.dumps(values).encode())

    def __str__(self) -> str:
        return self.hash.hexdigest()


def checksum_header(checksum: Checksum) -> bytes:
    """Make the start of a shard: a comment on the whole archive, which tar programs and WebDataset ignore."""
    return tarfile.TarInfo.create_pax_global_header({"comment": f"cafm checksum {checksum}"})


def read_checksum(file: IO[bytes]) -> str | None:
    """Read a shard's first `HEADER_BYTES`, and return the checksum there if `cafm pack` wrote one."""
    found = re.match(rb"\d+ comment=cafm checksum ([0-9a-f]{64})\n", file.read(HEADER_BYTES)[BLOCK:])
    return found[1].decode() if found else None
