"""Decoding, cropping and encoding items on all cores, in order and with bounded memory."""

import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from io import BytesIO
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cafm.data import images
from cafm.data.buckets import Size, nearest
from cafm.data.images import Unreadable
from cafm.data.packing.items import Decode, Item, read_item
from cafm.data.ranges import Scaling
from cafm.data.workers import follow_parent
from cafm.utils.errors import UsageError

CHUNK = 16  # items that a worker gets at once
MAY_HAVE_FRAMES = frozenset({"gif", "tif", "tiff", "webp", "png"})
SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "png": {"format": "PNG", "compress_level": 1},
    "jpg": {"format": "JPEG", "quality": 95, "subsampling": 0},
}


T = TypeVar("T")


class Packed(NamedTuple):
    payload: bytes | np.ndarray
    size: Size | None = None  # of its bucket
    more_frames: bool = False  # whether the file has frames or pages beyond the one that is packed


Converted = Packed | Unreadable


@dataclass(frozen=True)
class Converter:
    decode: Decode
    scaling: Scaling
    shape: tuple[int, ...]
    format: str  # of SAVE_OPTIONS, or "npy" for an array
    buckets: Sequence[Size] = ()

    def __call__(self, item: Item) -> tuple[Item, Converted]:
        """The item with the checksum of its content, and what becomes of it."""
        try:
            data = read_item(item)
            item = item.having(data)
            more_frames = item.extension in MAY_HAVE_FRAMES and images.has_more_frames(data)
            return item, self._convert(data)._replace(more_frames=more_frames)
        except Unreadable as error:
            return item, Unreadable(str(error))  # without the traceback's hold on the image

    def _convert(self, data: bytes) -> Packed:
        x = self.decode(data, self.scaling)
        if isinstance(x, np.ndarray):
            if x.shape != self.shape or len(self.shape) != 1:
                raise Unreadable(f"it is a {x.dtype} array of shape {x.shape}, not an image")
            return Packed(x)
        channels, height, width = self.shape
        size = self.buckets[int(nearest(self.buckets, x.height, x.width))] if self.buckets else None
        pixels = images.to_array(images.fit(x, *size or (height, width), bucketed=bool(size)), channels)
        if self.format == "npy":
            return Packed(pixels, size)
        file = BytesIO()
        images.from_array(pixels).save(file, **SAVE_OPTIONS[self.format])  # from pixels, so without metadata
        return Packed(file.getvalue(), size)


def in_parallel(work: Callable[[Item], T], items: Iterable[Item], workers: int) -> Generator[T, None, None]:
    """`work` of each item, in order."""
    if workers == 1:
        yield from map(work, items)
        return
    remaining = iter(items)
    pool = ProcessPoolExecutor(workers, initializer=_start_worker)
    pending: deque[Future[list[T]]] = deque()
    try:
        while chunk := list(islice(remaining, CHUNK)):
            pending.append(pool.submit(_work_through, work, chunk))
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


def _work_through(work: Callable[[Item], T], items: list[Item]) -> list[T]:
    return [work(item) for item in items]
