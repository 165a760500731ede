"""What every kind of source comes down to, and the shuffled list of it."""

import hashlib
import json
import shutil
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from cafm.data.images import decode_image


class Item(NamedTuple):
    """One sample to be packed, as a range of bytes in a file."""

    name: str  # unique within the source, and the same wherever the source is moved
    file: str = ""
    start: int = 0
    size: int = 0
    label: str | None = None
    text: str | None = None
    stamp: int = 0  # changes when the content does
    problem: str | None = None  # why it must be left out, if that is known already


@dataclass
class Collection:
    items: Iterable[Item]
    decode: Callable[[bytes], Image.Image | np.ndarray] = decode_image  # runs in the workers
    shape: tuple[int, ...] | None = None  # where all samples have the same
    numbered: bool = True  # whether a label such as "7" means the class of that number
    class_names: Sequence[str] = ()  # of those numbers


class Plan:
    """The items in an order fixed by their names and the seed. They lie on disk, so memory stays flat."""

    def __init__(self, items: Iterable[Item], seed: int, file: Path) -> None:
        self.database = sqlite3.connect(file)
        self.database.executescript(
            "PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; CREATE TABLE items (place BLOB, item TEXT);"
        )
        self.labels: Counter[str | None] = Counter()
        self.count = self.captioned = self.checksum = 0
        listed = tqdm(items, "listing", unit=" images", delay=2, leave=False)
        self.database.executemany("INSERT INTO items VALUES (?, ?)", (self._row(i, seed) for i in listed))

    def __iter__(self) -> Iterator[Item]:
        for (row,) in self.database.execute("SELECT item FROM items ORDER BY place"):
            yield Item(*json.loads(row))

    def close(self) -> None:
        self.database.close()

    def _row(self, item: Item, seed: int) -> tuple[bytes, str]:
        self.count += 1
        self.checksum ^= int.from_bytes(_digest(item._replace(file="")))  # whatever the order of listing
        if not item.problem:
            self.labels[item.label] += 1
            self.captioned += bool(item.text)
        return _digest([seed, item.name]), json.dumps(item)


def spool(file: IO[bytes], path: Path) -> Path:
    """An uncompressed local copy, since shuffling needs random access."""
    with path.open("wb") as copy:
        shutil.copyfileobj(file, copy)
    return path


def _digest(values: object) -> bytes:
    return hashlib.blake2b(json.dumps(values).encode(), digest_size=16).digest()
