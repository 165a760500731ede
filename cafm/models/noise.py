"""Noise that belongs to a sample, not to a batch or a device."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from cafm.utils.randomness import derive_seed


class Noise:
    """Seeded noise for the samples with the given indices. Each call returns the next draw, (B, *shape)."""

    def __init__(self, seed: int, indices: Iterable[int], shape: tuple[int, ...], like: Tensor) -> None:
        # torch's CPU generator keeps 32 bits of a seed, so one in four jobs of 50,000 would repeat a sample.
        self.streams = [np.random.default_rng(derive_seed(seed, "noise", i)) for i in indices]
        self.shape = shape
        self.device, self.dtype = like.device, torch.promote_types(like.dtype, torch.float32)

    def __call__(self) -> Tensor:
        values = np.empty((len(self.streams), *self.shape), np.float32)
        for stream, row in zip(self.streams, values, strict=True):
            stream.standard_normal(dtype=np.float32, out=row)
        return torch.from_numpy(values).to(self.device, self.dtype)
