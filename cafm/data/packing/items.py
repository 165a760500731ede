"""The items to which every kind of source is reduced, and their shuffled list."""

import hashlib
import json
import shutil
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from cafm.core.contracts.data import ArrayInfo
from cafm.data.fields import Request
from cafm.data.images import decode_image
from cafm.data.ranges import Scaling
from cafm.data.tars import MAX_MEMBER_BYTES
from cafm.utils.errors import Unreadable

Decode = Callable[[bytes, Scaling], Image.Image | np.ndarray]  # an item's bytes → an image, or an array
Part = tuple[str, int, int]  # a file, and the start and the size of a range of its bytes


class Item(NamedTuple):
    """One sample to be packed, as a range of bytes in a file."""

    name: str  # unique within the source, and the same wherever the source is moved
    file: str = ""
    start: int = 0
    size: int = 0
    label: str | None = None
    text: str | None = None
    stamp: int = 0  # its file's time of modification
    problem: str | None = None  # why it is left out
    extension: str = ""  # of an image file
    content: str | None = None  # a checksum of its bytes, once they have been read
    fields: Sequence[Part] = ()  # an image, .npy or JSON file for each of its source's `fields`

    @property
    def identity(self) -> list[str | None]:
        """All that decides the sample that it becomes."""
        return [self.name, self.label, self.text, self.content]


@dataclass
class ItemSource:
    """An opened source: its items, and how to decode them."""

    items: Iterable[Item]
    decode: Decode = decode_image  # runs in the workers
    shape: tuple[int, ...] | None = None  # where all samples have the same
    numbered: bool = True  # whether a label such as "7" means the class of that number
    class_names: Sequence[str] = ()  # of those numbers
    scaling: Scaling | None = None  # None if it must be found by reading the image files
    skipped: list[str] = field(default_factory=list)  # "name: cause"; complete once `items` has been read
    arrays: ArrayInfo | None = (
        None  # set if the samples keep their values; its statistics are yet to be found
    )
    fields: Sequence[Request] = ()
    dated_checksum: Callable[[], str] | None = None  # where version 1 listed other items than these


class PackingOrder:
    """The items in an order fixed by their names and the seed. They lie on disk, so memory stays flat."""

    def __init__(self, items: Iterable[Item], seed: int, file: Path) -> None:
        self.database = sqlite3.connect(file)
        self.database.executescript(
            "PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; CREATE TABLE items (place BLOB, item TEXT);"
        )
        self.labels: Counter[str | None] = Counter()
        self.count, self.captioned, self.dates = 0, False, 0
        listed = tqdm(items, "listing", unit=" samples", delay=2, leave=False)
        self.database.executemany("INSERT INTO items VALUES (?, ?)", (self._row(i, seed) for i in listed))

    def __iter__(self) -> Iterator[Item]:
        for (row,) in self.database.execute("SELECT item FROM items ORDER BY place"):
            yield Item(*json.loads(row))

    @property
    def dated_checksum(self) -> str:
        """The checksum of names, sizes and dates by which a manifest of version 1 knows its source."""
        return f"{self.dates:032x}"

    def close(self) -> None:
        """Close the database."""
        self.database.close()

    def _row(self, item: Item, seed: int) -> tuple[bytes, str]:
        self.count += 1
        self.dates ^= dated_digest(item)
        if not item.problem:
            self.labels[item.label] += 1
            self.captioned = self.captioned or bool(item.text)
        return _digest([seed, item.name]), json.dumps(item)


def dated_digest(item: Item) -> int:
    """Return an item's term in `dated_checksum`. The terms are XORed, so that their order does not matter."""
    dated = [item.name, "", item.start, item.size, item.label, item.text, item.stamp, item.problem]
    return int.from_bytes(_digest(dated))


def read_item(item: Item) -> bytes:
    """Read an item's bytes, or raise `Unreadable`."""
    if item.problem:
        raise Unreadable(item.problem)
    return read_part((item.file, item.start, item.size))


def read_part(part: Part) -> bytes:
    """Read a range of a file, or raise `Unreadable`."""
    name, start, size = part
    if size > MAX_MEMBER_BYTES:
        raise Unreadable(f"it is larger than the limit of {MAX_MEMBER_BYTES >> 30} GiB")
    try:
        with open(name, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs as much as the read)
            file.seek(start)
            return file.read(size)
    except OSError as error:
        raise Unreadable(error.strerror) from error


def read_and_hash(item: Item) -> tuple[Item, list[bytes]]:
    """Return the item with its checksum or its problem, and the bytes of its sample and of each field."""
    try:
        contents = [read_item(item), *map(read_part, item.fields)]
    except Unreadable as error:
        return item._replace(problem=str(error)), []
    return item._replace(content=" ".join(hashlib.sha256(data).hexdigest() for data in contents)), contents


def spool(file: IO[bytes], path: Path) -> Path:
    """Copy a stream to a local file, since shuffling needs random access."""
    with path.open("wb") as copy:
        shutil.copyfileobj(file, copy)
    return path


def _digest(values: object) -> bytes:
    return hashlib.blake2b(json.dumps(values).encode(), digest_size=16).digest()
