"""Turns the signals of a user or a scheduler into a request to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import torch

from cafm.parallel.world import World

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@contextmanager
def deferred_signals(world: World) -> Iterator[Callable[[], int]]:
    """Yields a function that gives a signal which any rank has received, or 0. A second Ctrl-C acts at once."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    def poll() -> int:
        ours = received[0] if received else 0
        if world.size == 1:
            return ours
        total, count = world.sum(torch.tensor([ours, ours > 0])).tolist()
        return total // max(count, 1)

    numbers = SIGNALS if threading.current_thread() is threading.main_thread() else []
    earlier = {number: signal.signal(number, note) for number in numbers}
    try:
        yield poll
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
