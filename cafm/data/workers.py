"""Worker processes that leave stopping to their parent, and never outlive it."""

import multiprocessing
import os
import signal
import threading

from cafm.utils.threads import available_cores

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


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


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
