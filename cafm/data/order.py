"""One endless order of samples, fixed by the seed, of which any part can be computed directly."""

import math

import numpy as np

from cafm.utils.randomness import derive_seed

WINDOW = 1 << 22  # samples that are shuffled together; ImageNet fits in one window


def permutation(count: int, *position: int | str) -> np.ndarray:
    """Shuffle the numbers below `count`, with a seed derived from `position`."""
    # Unlike its newer generators, NumPy keeps RandomState's numbers the same in every release.
    return np.random.RandomState(derive_seed(*position) % 2**32).permutation(count)


class Order:
    """The order of the samples. Each epoch shuffles shards, then samples within windows, to bound memory."""

    def __init__(self, counts: np.ndarray, seed: int, window: int = WINDOW) -> None:
        self.counts, self.seed = counts, seed
        self.total = int(counts.sum())
        windows = math.ceil(self.total / window)
        self.window = math.ceil(self.total / windows)  # equal windows, so that the last is as well mixed
        self.start, self.numbers = 0, np.empty(0, dtype=np.int64)

    def take(self, position: int, count: int) -> np.ndarray:
        """Return the numbers of the `count` samples from `position` on."""
        parts = []
        while count:
            if not self.start <= position < self.start + len(self.numbers):
                self._move_to(position)
            parts.append(self.numbers[position - self.start :][:count])
            position, count = position + len(parts[-1]), count - len(parts[-1])
        return np.concatenate(parts)

    def _move_to(self, position: int) -> None:
        epoch, offset = divmod(position, self.total)
        first = offset - offset % self.window
        places = first + permutation(min(self.window, self.total - first), self.seed, "samples", epoch, first)
        if self.window < self.total:
            shards = permutation(len(self.counts), self.seed, "shards", epoch)
            ends = self.counts[shards].cumsum()
            which = ends.searchsorted(places, side="right")
            places += (self.counts.cumsum()[shards] - ends)[which]
        self.start, self.numbers = epoch * self.total + first, places
