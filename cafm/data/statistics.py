"""The mean and the deviation of each channel of arrays, and which of their axes holds the channels."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from cafm.core.contracts.data import ArrayInfo
from cafm.utils.errors import require

ChannelAxis = int | Literal["none"] | None  # None to tell it from the data

MAX_USUAL_CHANNELS = 16  # a longer axis is more likely time or space
UNEVEN = 30  # a channel that varies this many times less than the whole would drown in the noise


class ArrayStatistics:
    """The mean and the variance of every value of a sample, over all samples, in float64."""

    def __init__(self, batches: Iterable[np.ndarray]) -> None:
        self.count = 0
        for batch in batches:
            x = batch.astype(np.float64)
            if not self.count:
                self.origin = x[0]  # measuring from a sample keeps the digits of values far from zero
                self.total, self.squares = np.zeros_like(x[0]), np.zeros_like(x[0])
                self.whole = np.ones(x[0].shape, bool)
            self.count += len(x)
            self.whole &= (x == np.rint(x)).all(0)
            self.total += (x - self.origin).sum(0)
            self.squares += np.square(x - self.origin).sum(0)

    def by_channel(self, axis: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the deviation of each index along `axis`, or with None of all values."""
        shift = self.total / self.count
        means, variances = self.origin + shift, (self.squares / self.count - shift**2).clip(min=0)
        others = tuple(each for each in range(means.ndim) if each != axis)
        return means.mean(others).reshape(-1), np.sqrt(variances.mean(others) + means.var(others)).reshape(-1)

    def channel_axis(self) -> int | None:
        """Choose the shortest axis if it is short, unless it is along another that the values' scale differs."""
        shape, overall = self.origin.shape, self.by_channel(None)[1][0]
        spreads = (self.by_channel(axis)[1] for axis in range(len(shape)))
        unevenness = [overall / std[std > 0].min() if std.any() else 1 for std in spreads]
        shortest = shape.index(min(shape))
        square = len(shape) > 1 and len(set(shape)) == 1
        if shape[shortest] <= MAX_USUAL_CHANNELS and not square:
            return (
                shortest if max(unevenness) <= UNEVEN * unevenness[shortest] else int(np.argmax(unevenness))
            )
        return int(np.argmax(unevenness)) if max(unevenness) > UNEVEN else None

    def described(self, known: ArrayInfo, axis: ChannelAxis) -> ArrayInfo:
        """Add the statistics to what is `known` of the samples."""
        shape = self.origin.shape
        chosen = self.channel_axis() if axis is None else None if axis == "none" else axis
        if chosen is not None:
            require(
                -len(shape) <= chosen < len(shape),
                f"A sample of shape {shape} has no axis {chosen}. The first axis of one sample is 0.",
            )
            chosen %= len(shape)
        mean, std = self.by_channel(chosen)
        whole = tuple(np.flatnonzero(self.whole).tolist()) if known.columns else ()
        return replace(known, mean=tuple(mean.tolist()), std=tuple(std.tolist()), axis=chosen, whole=whole)


def pooled(parts: Sequence[ArrayInfo], counts: Sequence[int]) -> ArrayInfo:
    """Describe several sets of samples of one form as one. `counts` are their numbers of samples."""
    shares, origin = np.array(counts) / sum(counts), np.array(parts[0].mean)
    offsets, stds = np.array([part.mean for part in parts]) - origin, np.array([part.std for part in parts])
    shift = shares @ offsets
    std = np.sqrt(shares @ (stds**2 + (offsets - shift) ** 2))
    return replace(
        parts[0],
        mean=tuple((origin + shift).tolist()),
        std=tuple(std.tolist()),
        whole=tuple(place for place in parts[0].whole if all(place in part.whole for part in parts)),
        class_counts=tuple(map(sum, zip(*(part.class_counts for part in parts), strict=False))),
    )
