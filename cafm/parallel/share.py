"""Divides numbered samples among ranks, and combines the ranks' results."""

import logging
import math
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

Value = TypeVar("Value")


@dataclass(frozen=True)
class Share:
    """One rank's part of `count` samples. The ranks take turns, `batch` samples at a time."""

    count: int
    batch: int
    rank: int = 0
    ranks: int = 1

    @classmethod
    def of(cls, count: int, batch: int) -> "Share":
        """Return this process's share, in batches of equal size and at most `batch` samples."""
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        rounds = math.ceil(count / (batch * ranks))
        return cls(count, math.ceil(count / (rounds * ranks)), rank, ranks)

    def spans(self) -> list[range]:
        """List the samples in each of this rank's batches. Ranks have equally many, so some may be empty."""
        starts = (start + self.rank * self.batch for start in range(0, self.count, self.batch * self.ranks))
        return [range(start, min(start + self.batch, self.count)) for start in starts]


def from_every_rank(value: Value) -> list[Value]:
    """Gather a small value from every rank, in their order. The ranks wait for each other here."""
    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def summed(tensor: Tensor) -> Tensor:
    """Sum a tensor over all ranks, in place."""
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def progress(description: str, total: int, done: int = 0) -> tqdm:
    """Open a progress bar that appears only on the first rank, and only for work that takes a while."""
    quiet = not logging.getLogger("cafm").isEnabledFor(logging.INFO)
    return tqdm(
        desc=description, total=total, initial=done, unit="sample", delay=2, leave=False, disable=quiet
    )
