"""Samples that keep their values: vectors, signals, fields and clips."""

import logging
import math
from collections.abc import Iterable, Iterator

import numpy as np
from tqdm import tqdm

from cafm.core.contracts.data import ArrayInfo
from cafm.data.npy import read_array, require_finite
from cafm.data.packing.items import Decode, Item, ItemSource, read_item
from cafm.data.packing.measure import CHUNK_VALUES
from cafm.data.ranges import Scaling
from cafm.data.statistics import ArrayStatistics, ChannelAxis
from cafm.utils.errors import Unreadable, UsageError, abridged, counted

MAX_BATCH = 4096

log = logging.getLogger(__name__)


def decode_array(data: bytes, scaling: Scaling) -> np.ndarray:
    """Decode an .npy file as it is."""
    if not data.startswith(np.lib.format.MAGIC_PREFIX):
        raise Unreadable("it is no .npy array, which --raw needs")
    if not (x := read_array(data, any_numbers=True)).size:
        raise Unreadable("its array is empty")
    return np.atleast_1d(x)


def measure_arrays(
    source: ItemSource, items: Iterable[Item], axis: ChannelAxis, name: str
) -> tuple[tuple[int, ...], ArrayInfo]:
    """Read every array once. Return their shape, which must be one, and their statistics."""
    assert source.arrays
    statistics = ArrayStatistics(_batches(items, source.decode, name))
    return statistics.origin.shape, statistics.described(source.arrays, axis)


def report_channels(arrays: ArrayInfo) -> None:
    """Log how a run will standardise the samples."""
    if arrays.columns:
        constant = [name for name, std in zip(arrays.columns, arrays.std, strict=True) if not std]
        if constant:
            log.info("These columns never change, and will not in samples: %s.", abridged(constant))
    elif arrays.axis is None:
        log.info("All values of a sample count as one channel. --channel-axis names an axis of channels.")
    else:
        channels = counted(len(arrays.mean), "channel")
        log.info("Axis %d of a sample counts as its %s. --channel-axis names another.", arrays.axis, channels)


def _batches(items: Iterable[Item], decode: Decode, name: str) -> Iterator[np.ndarray]:
    batch: list[np.ndarray] = []
    shape, first, reason = None, "", "there are none"
    for item in tqdm(items, "measuring", unit=" samples", delay=2, leave=False):
        try:
            x = require_finite(np.asarray(decode(read_item(item), Scaling())))
        except Unreadable as error:  # it is listed when it is packed
            reason = f"{item.name}: {error}"
            continue
        if shape is None:
            shape, first = x.shape, item.name
        if x.shape != shape:
            raise UsageError(
                f"In {name}, {first} has the shape {shape}, but {item.name} has {x.shape}. "
                "Cut or pad all arrays to one shape."
            )
        batch.append(x)
        if len(batch) >= min(MAX_BATCH, CHUNK_VALUES / math.prod(shape)):
            yield np.array(batch)
            batch = []
    if shape is None:
        raise UsageError(f"None of the arrays in {name} can be read. For example, {reason}.")
    if batch:
        yield np.array(batch)
