"""The processes of a run, as torchrun describes them."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from cafm.utils.errors import UsageError

Result = TypeVar("Result")

# gloo reports a lost peer as a plain RuntimeError.
_LOST_PEER = re.compile(r"gloo.*(closed|reset|timed out|broken pipe|read error)", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class World:
    """This process's place among the ranks of a job. All ranks must call its methods together."""

    device: torch.device
    rank: int = 0
    size: int = 1
    control: Any = None  # a CPU group: agreeing on something never waits for a GPU

    @property
    def first(self) -> bool:
        """Whether this is rank 0, which writes the files."""
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        """Add up a tensor on the CPU over all ranks, in place."""
        if self.size > 1:
            distributed.all_reduce(values, group=self.control)
        return values

    def gather(self, value: Result) -> list[Result]:
        """Return every rank's value, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, group=self.control)
        return values

    def together(self, function: Callable[[], Result]) -> list[Result]:
        """Call `function` on every rank and return all results. If one meets a UsageError or OSError, all raise it."""
        outcome: Any
        try:
            outcome = function()
        except (UsageError, OSError) as error:
            if self.size == 1:
                raise
            outcome = UsageError(error.message) if isinstance(error, UsageError) else error
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def on_first(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function` on the first rank alone, and give all ranks its result or its error."""
        return self.together(lambda: function(*arguments) if self.first else None)[0]  # type: ignore[return-value]


@contextmanager
def cpu_group() -> Iterator[Any]:
    """Open a gloo group of all ranks for the block.

    A group left open keeps its threads, which abort the process if they free a tensor as Python exits.
    """
    group = distributed.new_group(backend="gloo", timeout=timeout())
    try:
        yield group
    finally:
        distributed.destroy_process_group(group)


def timeout() -> timedelta:
    """Return how long a group of ranks waits for one that is silent."""
    return timedelta(seconds=float(os.environ.get("CAFM_TIMEOUT", 1800)))


def default_device() -> torch.device:
    """Return this process's GPU, or the CPU if there is none."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if index >= (count := torch.cuda.device_count()):
        raise UsageError(
            f"More processes were started than this node has GPUs. Use --nproc-per-node={count}."
        )
    return torch.device("cuda", index)


@contextmanager
def joined() -> Iterator[World]:
    """Join torchrun's other processes, if any."""
    device = default_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World(device)
        return
    ours = not distributed.is_initialized()
    try:
        if ours:
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, timeout=timeout())
        with cpu_group() as control:
            yield World(device, distributed.get_rank(), distributed.get_world_size(), control)
    except RuntimeError as error:
        if not (isinstance(error, distributed.DistError) or _LOST_PEER.search(str(error))):
            raise
        raise UsageError(
            f"Rank {os.environ.get('RANK')} lost contact with another rank, which has died or stalled. "
            f"Repeat the command to resume from the last checkpoint.\n({str(error).splitlines()[0][:200]})"
        ) from error
    if ours:  # not after a failure, when NCCL could wait for a lost rank
        distributed.destroy_process_group()
