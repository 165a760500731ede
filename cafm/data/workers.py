"""Worker processes that leave stopping to their parent, and never outlive it."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from multiprocessing.context import BaseContext
from typing import TypeVar

from cafm.utils.errors import UsageError
from cafm.utils.threads import available_cores

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
CHUNK = 16  # items that a worker gets at once

A = TypeVar("A")
B = TypeVar("B")


def init_worker(_worker: int = 0) -> None:
    """Make this worker ignore signals to stop, and exit when its parent does.

    Ctrl-C and schedulers signal every process, but the parent must save first.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def default_workers() -> int:
    """Return this rank's share of the cores less one for the training itself, from 1 to 8."""
    share = available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(8, share - 1))


def parallel_map(
    work: Callable[[A], B],
    items: Iterable[A],
    workers: int,
    chunk: int = CHUNK,
    context: BaseContext | None = None,
) -> Generator[B, None, None]:
    """Yield `work(item)` for each item in order. Unlike `Executor.map`, it holds only a few at a time."""
    if workers == 1:
        yield from map(work, items)
        return
    remaining = iter(items)
    pool = ProcessPoolExecutor(workers, context, initializer=_start_worker)
    running: Iterable[B] = ()
    try:
        while block := list(islice(remaining, 2 * workers * chunk)):
            queued = pool.map(work, block, chunksize=chunk)  # keeps the workers busy meanwhile
            yield from running
            running = queued
        yield from running
    except BrokenProcessPool:
        raise UsageError(
            "A worker was killed, probably for lack of memory. Repeat the command with fewer workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    init_worker()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a broken pool stops its other workers with it


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
