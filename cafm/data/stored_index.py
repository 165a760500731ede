"""The index of a shard with its CRCs, and `index.zip`, in which `cafm pack` stores it beside large data.

Without that file, each machine must scan all shards once to find their samples, and download remote ones for it.
"""

import logging
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from cafm.data.index import CHECKSUM_BYTES, SPAN, is_large, map_shards, scan
from cafm.data.manifest import Shard
from cafm.data.storage.download import open_remote
from cafm.data.storage.retries import NotServed
from cafm.utils.files import replacing
from cafm.utils.urls import is_remote, split_query

NAME = "index.zip"
VERSION = "1"  # the folder in the archive, which holds a `Scan` under each shard's checksum
MAX_BYTES = 2 << 30
CRC = np.dtype("<u4")

log = logging.getLogger(__name__)


class Scan(NamedTuple):
    """A shard's checksum, its spans, and a CRC-32 of each span by which fetched bytes are verified."""

    checksum: str
    spans: np.ndarray
    crcs: np.ndarray

    @classmethod
    def of(cls, file: IO[bytes], name: str, ends_only: bool) -> "Scan":
        """Read a shard."""
        checksum, spans = scan(file, name, ends_only)
        crcs = np.empty(len(spans), CRC)
        for row, (start, end, *_) in enumerate(spans.tolist()):
            file.seek(start)
            crcs[row] = zlib.crc32(file.read(end - start))
        return cls(checksum, spans, crcs)

    @classmethod
    def parse(cls, data: bytes) -> "Scan":
        """Undo `to_bytes`."""
        count = (len(data) - CHECKSUM_BYTES) // (SPAN.itemsize + CRC.itemsize)
        spans = np.frombuffer(data, SPAN, count, CHECKSUM_BYTES)
        return cls(
            data[:CHECKSUM_BYTES].hex(), spans, np.frombuffer(data, CRC, count, CHECKSUM_BYTES + spans.nbytes)
        )

    def to_bytes(self) -> bytes:
        """Serialize the three parts, one after another."""
        return bytes.fromhex(self.checksum) + self.spans.tobytes() + self.crcs.tobytes()


def write_index(folder: Path, shards: Sequence[Shard]) -> None:
    """Store the index of a pack's shards, unless the pack is small, has no checksums or has the file already."""
    small = not is_large(shard.bytes or 0 for shard in shards)
    if small or not shards[0].checksum or (folder / NAME).exists():
        return
    with replacing(folder / NAME) as path, zipfile.ZipFile(path, "w") as archive:

        def add(shard: Shard) -> None:
            with (folder / shard.name).open("rb") as file:
                data = Scan.of(file, shard.name, ends_only=True).to_bytes()
            undated = zipfile.ZipInfo(f"{VERSION}/{shard.checksum}")
            archive.writestr(undated, data, zipfile.ZIP_DEFLATED)

        map_shards(add, list({shard.checksum: shard for shard in shards}.values()))


def address_of_index(shard: Shard) -> str:
    """Return where the stored index of a shard would be, with the shard's access token."""
    if not is_remote(shard.name):
        return str(Path(shard.name).with_name(NAME))
    address, query = split_query(shard.name)
    return f"{address.rpartition('/')[0]}/{NAME}{query}"


def stored_scans(shards: Sequence[Shard]) -> dict[Shard, bytes]:
    """Return the scans that the packs of these shards have stored. Any that are missing can be made again."""
    by_address = defaultdict(list)
    for shard in shards:
        if shard.checksum:
            by_address[address_of_index(shard)].append(shard)
    return {
        shard: found
        for address, its in by_address.items()
        for shard, found in _read_index(address, its).items()
    }


def _read_index(address: str, shards: Sequence[Shard]) -> dict[Shard, bytes]:
    try:
        with open_remote(address) if is_remote(address) else Path(address).open("rb") as file:
            data = b"".join(islice(iter(partial(file.read, 1 << 20), b""), MAX_BYTES >> 20))
    except (NotServed, OSError):
        return {}
    found = {}
    with suppress(zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, RuntimeError):
        archive = zipfile.ZipFile(BytesIO(data))
        for shard in shards:
            with suppress(KeyError):
                entry = archive.getinfo(f"{VERSION}/{shard.checksum}")
                if CHECKSUM_BYTES < entry.file_size <= (shard.bytes or 0):
                    found[shard] = archive.read(entry)
    if len(found) < len(shards):
        log.warning(
            "%s is damaged, or of other shards or a newer cafm, so all shards are read to index them.",
            split_query(address)[0],
        )
    return found
