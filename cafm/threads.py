"""How many CPU threads a piece of work gets.

Threads meet at the end of every operator. When the operators are small, a second thread gains almost nothing,
and if another program holds its core, every meeting waits for the scheduler.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import nn

WORK_PER_THREAD = 1e9  # multiply-adds in one forward pass
PIXELS_PER_POSITION = 16

_available: ContextVar[int | None] = ContextVar("available", default=None)  # before the outermost limit


def forward_work(network: nn.Module, shape: tuple[int, ...], batch: int) -> float:
    """Estimate the multiply-adds of a forward pass, as if each weight acted once on every 4 × 4 pixels."""
    positions = max(1, math.prod(shape[1:]) / PIXELS_PER_POSITION)
    return sum(parameter.numel() for parameter in network.parameters()) * positions * batch


def available_threads() -> int:
    """Torch's number of threads, apart from any limit that `threads_for` has set."""
    return _available.get() or torch.get_num_threads()


def set_by_user() -> bool:
    """Whether the environment or a call of `torch.set_num_threads` has chosen the number of threads."""
    if os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS"):
        return True
    # Torch's default is the machine's physical cores, as for its other pool, or those that this process may use.
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return available_threads() not in (torch.get_num_interop_threads(), allowed)


def thread_count(work: float) -> int:
    """The threads for `work`, from `forward_work`. The load plays no part, so results stay repeatable."""
    if set_by_user():
        return available_threads()
    return max(1, int(min(work / WORK_PER_THREAD, available_threads())))


@contextmanager
def threads_for(work: float) -> Iterator[None]:
    """Use `thread_count(work)` threads inside the block. With `math.inf`, lift an outer limit."""
    before, count = torch.get_num_threads(), thread_count(work)
    if count == before:
        yield
        return
    token = _available.set(available_threads())
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        _available.reset(token)
