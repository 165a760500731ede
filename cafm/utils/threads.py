"""How many CPU threads a piece of work gets.

Threads meet at the end of every operator. When the operators are small, a second thread gains almost nothing,
and if another program holds its core, every meeting waits for the scheduler.
"""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import torch
from torch import nn

from cafm.utils.base_weights import weight_count

WORK_PER_THREAD = 1e9  # multiply-adds in one forward pass
PIXELS_PER_POSITION = 16

_available: ContextVar[int | None] = ContextVar("available", default=None)


def forward_work(network: nn.Module, shape: tuple[int, ...], batch: int) -> float:
    """Estimate the multiply-adds of a forward pass, as if each weight acted once on every 4 × 4 pixels."""
    positions = max(1, math.prod(shape[1:]) / PIXELS_PER_POSITION)
    return weight_count(network) * positions * batch


def available_cores() -> int:
    """Count the cores on which this process may run."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_threads() -> int:
    """Return the most threads that this process may use, whatever `threads_for` has set for now."""
    return _available.get() or torch.get_num_threads()


def set_by_user() -> bool:
    """Whether the environment or a call of `torch.set_num_threads` has chosen the number of threads."""
    if _available.get():  # only set where the user has not chosen
        return False
    if os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS"):
        return True
    # Torch's default is the number of physical cores, like its inter-op pool's, or of the available ones.
    return torch.get_num_threads() not in (torch.get_num_interop_threads(), available_cores())


def thread_count(work: float) -> int:
    """Choose the threads for `work`, from `forward_work`. It ignores the load, so results stay repeatable."""
    if set_by_user():
        return available_threads()
    return max(1, int(min(work / WORK_PER_THREAD, available_threads())))


def threads_for(work: float) -> AbstractContextManager[None]:
    """Use `thread_count(work)` threads inside the block. With `math.inf`, lift an outer block's limit."""
    return _using(thread_count(work), available_threads())


def sharing_threads(processes: int) -> AbstractContextManager[None]:
    """Inside the block, keep to this process's part of threads that several processes share."""
    share = max(1, available_threads() // processes)
    return _using(share, share)


@contextmanager
def _using(count: int, available: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if set_by_user() or (count, available) == (before, available_threads()):
        yield
        return
    token = _available.set(available)
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        _available.reset(token)
