"""Notices that a streamed shard without a manifest's checksum has changed since the run first read it.

Such shards are too large to hash before a run starts, so readers leave *marks*: a CRC-32 of a shard's first sample,
which finds another shard in its place at once, and one of all its samples.
"""

import zlib
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence

from cafm.core.contracts.data import Cursor
from cafm.data.manifest import Shard
from cafm.data.records import Record
from cafm.utils.errors import require
from cafm.utils.urls import shown

Mark = tuple[str, int]  # a key like "7 first" or "7 all" for shard 7, and the CRC-32


def marking(records: Iterable[Record], number: int, marks: list[Mark]) -> Iterator[Record]:
    """Yield the records of the shard with this number, and append its marks to `marks`."""
    crc = 0
    for sample, record in enumerate(records):
        for file in record.files.values():
            crc = zlib.crc32(file.data, crc)
        if sample == 0:
            marks.append((f"{number} first", crc))
        yield record
    marks.append((f"{number} all", crc))


class Marks:
    """The marks that a rank knows: its readers', and those that any rank has saved, which rank 0 saves again."""

    def __init__(self, shards: Sequence[Shard], saved: Sequence[dict[str, int]], cursor: Cursor) -> None:
        self.shards = shards
        self.known = {} if cursor.accept_changes else dict(ChainMap(*saved))
        self.own = dict(self.known) if cursor.rank == 0 else {}

    def compare(self, marks: Iterable[Mark]) -> None:
        """Remember new marks, and refuse a shard whose mark has changed."""
        for key, crc in marks:
            if key not in self.known:
                self.known[key] = crc
                self.own = self.own | {key: crc}  # a state that was handed out stays as it was
            require(
                self.known[key] == crc,
                f"The shard {shown(self.shards[int(key.split()[0])].name)} has changed since this run first "
                "read it. Restore it. Or, to go on with it all the same, add --accept DATA.",
            )
