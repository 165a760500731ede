"""Finding the range of a source's values. It is one for all images, so that dark ones stay dark."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing, suppress

import numpy as np
from tqdm import tqdm

from cafm.data import images
from cafm.data.packing.items import Decode, Item, read_item
from cafm.data.ranges import BYTES, FULL, Range, Scaling, ValueStats, kind_of
from cafm.data.workers import parallel_map
from cafm.utils.errors import Unreadable, UsageError

MAY_HAVE_HIGH_DEPTH = frozenset(
    {"png", "tif", "tiff", "ppm", "pgm", ""}
)  # by extension, so that no JPEG is opened
PNG_DEPTH = 24  # the byte of a PNG file that gives its bits per value
CHUNK_VALUES = 1 << 22
DARK = 32  # 8-bit values that stay below this look black
AS_RAW = "Other data keeps its values with --raw."

log = logging.getLogger(__name__)


def scaling_of_array(x: np.ndarray, name: str, given: Range | None) -> Scaling:
    """Find the range of an array's values, unless it is given."""
    kind = kind_of(x)
    if given:
        return Scaling({kind: given}, certain=True)
    values = x.reshape(-1)
    chunks = (values[start : start + CHUNK_VALUES] for start in range(0, len(values), CHUNK_VALUES))
    stats = sum(map(ValueStats.of, chunks), ValueStats())
    if (found := stats.range(kind)) is None:
        raise UsageError(
            f"The values in {name} {stats.why_unclear}. For images, give --range BLACK WHITE. {AS_RAW}"
        )
    if kind == BYTES and found == FULL[BYTES]:
        if 0 < stats.high < DARK:
            log.info(
                "The values reach only %g of 255. `--range 0 %g` brightens them.", stats.high, stats.high
            )
        return Scaling(certain=True)
    _report(kind, stats, found)
    return Scaling({kind: found}, certain=True)


def scaling_of_files(items: Iterable[Item], decode: Decode, given: Range | None, workers: int) -> Scaling:
    """Find the ranges of image files with more than 8 bits, or of masks. `items` is iterated twice.

    A given range applies to the images with more than 8 bits, or to all if there are none.
    """
    by_kind: dict[str, ValueStats] = defaultdict(ValueStats)
    candidates = (item for item in items if item.extension in MAY_HAVE_HIGH_DEPTH)
    with closing(parallel_map(_high_depth_stats, candidates, workers)) as results:
        for kind, stats in filter(None, tqdm(results, "measuring", unit=" images", delay=2, leave=False)):
            by_kind[kind] += stats
    if given:
        return Scaling(dict.fromkeys(by_kind or [BYTES], given), certain=True)
    if not by_kind and _are_masks(items, decode):
        by_kind[BYTES] = ValueStats(0, 1)
    ranges = {kind: found for kind, stats in by_kind.items() if (found := stats.range(kind))}
    for kind, found in ranges.items():
        _report(kind, by_kind[kind], found)
    return Scaling(ranges, unclear={kind: by_kind[kind] for kind in by_kind.keys() - ranges.keys()})


def _high_depth_stats(item: Item) -> tuple[str, ValueStats] | None:
    with suppress(Unreadable):  # it is listed when it is packed
        start = read_item(item._replace(size=min(item.size, PNG_DEPTH + 1)))
        if start.startswith(b"\x89PNG") and start[PNG_DEPTH:] != bytes([16]):
            return None
        values = images.open_image(read_item(item))
        if isinstance(values, np.ndarray):
            return kind_of(values), ValueStats.of(images.without_alpha(values))
    return None


def _are_masks(items: Iterable[Item], decode: Decode) -> bool:
    """Whether all images are grey and hold only 0 and 1. The first ordinary one ends the search."""
    highest = 0
    for item in items:
        with suppress(Unreadable):
            pixels = np.asarray(decode(read_item(item), images.FULL_SCALE))
            if pixels.dtype != np.uint8 or pixels.ndim != 2 or pixels.max() > 1:
                return False
            highest = max(highest, pixels.max())
    return bool(highest)


def _report(kind: str, stats: ValueStats, found: Range) -> None:
    black, white = found
    clipped = " The rest is clipped." if stats.low < black or stats.high > white else ""
    log.info(
        f"The {kind} values run from {stats.low:g} to {stats.high:g}, "
        f"so {black:g} is black and {white:g} is white.{clipped}"
    )
