"""Threads that wait for the network. Unlike an executor's, they never keep a stopping process alive."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from multiprocessing.pool import ThreadPool
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def in_background(work: Callable[[], B]) -> Future[B]:
    """Start `work` in a thread of its own."""
    future: Future[B] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def map_in_threads(work: Callable[[A], B], values: Sequence[A], threads: int = 16) -> Iterator[B]:
    """Yield the results of `work` in order, computing several at a time."""
    if min(threads, len(values)) < 2:
        yield from map(work, values)
        return
    with ThreadPool(min(threads, len(values))) as pool:
        yield from pool.imap(work, values)
