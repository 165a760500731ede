"""Turns a signal, or a failure to read data, into a request to all ranks to save and stop."""

import signal
import threading
from contextlib import suppress
from types import FrameType

import torch
from tensordict import TensorDict

from cafm.core.contracts.data import Batches
from cafm.parallel.world import World
from cafm.utils.errors import Interrupted, UsageError

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class _StopWaiting(BaseException):
    """Raised by the signal handler, through whatever a source is waiting in."""


class StopRequests:
    """Collects this rank's reasons to stop.

    Inside its `with` block, a signal is only noted and no longer ends the process. A second Ctrl-C acts at once.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self.signals: list[int] = []
        self.failure: Exception | None = None
        self.waiting = False

    def __enter__(self) -> "StopRequests":
        numbers = SIGNALS if threading.current_thread() is threading.main_thread() else []
        self.handlers = {number: signal.signal(number, self._on_signal) for number in numbers}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def next_batch(self, batches: Batches) -> TensorDict | None:
        """Return the next batch, or None on every rank if any of them must stop. A signal ends the wait."""
        fields = None
        with suppress(_StopWaiting):
            try:
                self.waiting = True
                fields = None if self.signals else next(batches)
            except Exception as error:
                self.failure = error
            finally:
                self.waiting = False
        return None if self.pending() else fields

    def pending(self) -> bool:
        """Whether any rank must stop. All ranks call this together."""
        ours = bool(self.signals or self.failure)
        return bool(self.world.sum(torch.tensor(int(ours)))) if self.world.size > 1 else ours

    def error(self) -> BaseException:
        """Return the error to raise once `pending` has said to stop. All ranks call this together."""
        failure = self.failure
        message = failure and (failure.message if isinstance(failure, UsageError) else repr(failure))
        messages, signals = zip(*self.world.gather((message, self.signals)), strict=True)
        if failure:
            return failure
        if any(messages):
            return UsageError(next(filter(None, messages)))
        return Interrupted(next(filter(None, signals))[0])

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self.signals:
            raise KeyboardInterrupt
        self.signals.append(number)
        if self.waiting:
            self.waiting = False
            raise _StopWaiting
