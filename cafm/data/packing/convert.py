"""Decoding, cropping and encoding items on all cores, in order and with bounded memory."""

import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from io import BytesIO
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from cafm.data import images
from cafm.data.buckets import Size, nearest
from cafm.data.images import Unreadable
from cafm.data.packing.items import Item
from cafm.data.tars import MAX_MEMBER_BYTES
from cafm.data.workers import follow_parent
from cafm.errors import UsageError

CHUNK = 16  # items that a worker gets at once
SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "png": {"format": "PNG", "compress_level": 1},
    "jpg": {"format": "JPEG", "quality": 95, "subsampling": 0},
}


class Packed(NamedTuple):
    payload: bytes | np.ndarray
    size: Size | None = None  # of its bucket


Converted = Packed | Unreadable


@dataclass(frozen=True)
class Converter:
    decode: Callable[[bytes], Image.Image | np.ndarray]
    shape: tuple[int, ...]
    format: str  # of SAVE_OPTIONS, or "npy" for an array
    buckets: Sequence[Size] = ()

    def __call__(self, items: list[Item]) -> list[tuple[Item, Converted]]:
        results: list[tuple[Item, Converted]] = []
        for item in items:
            try:
                results.append((item, self._convert(item)))
            except Unreadable as error:
                results.append((item, Unreadable(str(error))))  # without the traceback's hold on the image
        return results

    def _convert(self, item: Item) -> Packed:
        x = self.decode(_read(item))
        if isinstance(x, np.ndarray):
            if x.shape != self.shape or len(self.shape) != 1:
                raise Unreadable(f"it is a {x.dtype} array of shape {x.shape}, not an image")
            return Packed(x)
        channels, side, _ = self.shape
        size = self.buckets[int(nearest(self.buckets, x.height, x.width))] if self.buckets else None
        pixels = images.to_array(images.fit(x, *size or (side, side), bucketed=bool(size)), channels)
        if self.format == "npy":
            return Packed(pixels, size)
        file = BytesIO()
        images.from_array(pixels).save(file, **SAVE_OPTIONS[self.format])  # from pixels, so without metadata
        return Packed(file.getvalue(), size)


def convert_all(
    items: Iterable[Item], converter: Converter, workers: int
) -> Generator[tuple[Item, Converted], None, None]:
    remaining = iter(items)
    chunks = iter(lambda: list(islice(remaining, CHUNK)), [])
    if workers == 1:
        for chunk in chunks:
            yield from converter(chunk)
        return
    pool = ProcessPoolExecutor(workers, initializer=_start_worker)
    pending: deque[Future[list[tuple[Item, Converted]]]] = deque()
    try:
        for chunk in chunks:
            pending.append(pool.submit(converter, chunk))
            if len(pending) > 4 * workers:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    except BrokenProcessPool:
        raise UsageError(
            "A worker was killed, probably for lack of memory. Repeat the command with fewer --workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    follow_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # with which a broken pool stops its other workers


def _read(item: Item) -> bytes:
    if item.problem:
        raise Unreadable(item.problem)
    if item.size > MAX_MEMBER_BYTES:
        raise Unreadable(f"it is larger than the limit of {MAX_MEMBER_BYTES >> 30} GiB")
    try:
        with open(item.file, "rb") as file:  # noqa: PTH123 (a Path costs as much as the read)
            file.seek(item.start)
            return file.read(item.size)
    except OSError as error:
        raise Unreadable(error.strerror) from error
