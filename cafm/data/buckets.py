"""Aspect-ratio buckets of one area. Each global batch comes from one bucket, so every rank sees one shape."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from cafm.data.order import Order
from cafm.utils.errors import require
from cafm.utils.randomness import derive_seed

Size = tuple[int, int]  # height and width in pixels

RATIOS = (4 / 3, 3 / 2, 16 / 9, 2)  # and their inverses, and the square
MULTIPLE = 16  # of every side: a usual VAE's stride, 8, times a usual patch, 2

log = logging.getLogger(__name__)


def bucket_sizes(side: int, stride: int = 1) -> list[Size]:
    """List the buckets' sizes, the square first. Each is as large as side² pixels allow.

    `stride` is that of a codec, which must divide every side too.
    """
    multiple = math.lcm(MULTIPLE, stride)
    require(side % multiple == 0, f"Buckets need a size that is a multiple of {multiple}, unlike {side}.")
    units = side // multiple
    shorts = (round(units / math.sqrt(ratio)) for ratio in RATIOS)
    wide = [(short * multiple, units**2 // short * multiple) for short in shorts]
    return list(dict.fromkeys([(side, side), *wide, *((width, height) for height, width in wide)]))


def nearest(sizes: Sequence[Size], heights: np.ndarray | int, widths: np.ndarray | int) -> np.ndarray:
    """Return for each image the number of the bucket that crops the least."""
    slopes = np.log([height / width for height, width in sizes])
    order = slopes.argsort()
    borders = (slopes[order][1:] + slopes[order][:-1]) / 2
    return order[borders.searchsorted(np.log(np.divide(heights, widths)))]


class BucketOrder:
    """Which bucket each step draws from, and which samples. Any step can be computed directly.

    A bucket of n samples has its k-th batch at the time (k + u) / n, for a random u in [0, 1), and steps
    follow these times. So all samples come equally often, and no pattern can lock on to the players' turns.
    """

    def __init__(self, buckets: np.ndarray, shard_counts: np.ndarray, seed: int, batch: int) -> None:
        self.seed, self.batch, self.total = seed, batch, len(buckets)
        self.members = {b: np.flatnonzero(buckets == b) for b in np.unique(buckets).tolist()}
        ends = shard_counts.cumsum()
        self.orders = {
            b: Order(np.diff(members.searchsorted(ends), prepend=0), derive_seed(seed, "bucket", b))
            for b, members in self.members.items()
        }
        if few := sum(len(members) for members in self.members.values() if len(members) < batch):
            log.warning(
                f"{few:,} of {self.total:,} samples lie in buckets smaller than a batch of {batch:,}. "
                "They are drawn no more often than others, but their batches hold repeats."
            )

    def take(self, step: int, share: range) -> tuple[int, np.ndarray]:
        """Return the step's bucket, and the numbers of the samples at these positions of its batch."""
        # Only the turns near this step are sorted. Those that are surely earlier are just counted.
        margin, earlier, near = len(self.members) + 1, 0, []
        for bucket, members in self.members.items():
            n = len(members)
            turns = range(max(0, (step - margin) * n // self.total), (step + margin) * n // self.total + 1)
            earlier += turns.start
            near += [((k + derive_seed(self.seed, "turn", bucket, k) / 2**63) / n, bucket, k) for k in turns]
        _, bucket, turn = sorted(near)[step - earlier]
        places = self.orders[bucket].take(turn * self.batch + share.start, len(share))
        return bucket, self.members[bucket][places]
