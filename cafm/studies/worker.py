"""A second process that trains runs of a study. As a script, this module is that process.

It is started afresh, because forking is unsafe once torch has threads, and `multiprocessing` would run the
user's script again. The two processes exchange Python objects over their private pipes.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

from tqdm import tqdm

from cafm.parallel.world import World
from cafm.utils.errors import Diverged, Interrupted, UsageError
from cafm.utils.precision import CPU
from cafm.utils.threads import sharing_threads

Task = Callable[[World], None]  # trains one run, and can be pickled


class Worker:
    """The handle of such a process. It starts at once, so that it has imported torch when it gets a run."""

    def __init__(self, processes: int) -> None:
        level = logging.getLogger("cafm").getEffectiveLevel()
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(processes), str(level)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONIOENCODING": "utf-8"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C goes to the study, which passes it on once
        )
        self.relay = threading.Thread(target=self._show_output, daemon=True)
        self.relay.start()

    def train(self, task: Task, folder: Path) -> None:
        """Have the process train the run in `folder`, and raise what it raises."""
        try:
            _send(task, self.process.stdin)
            failure = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError):
            raise UsageError(
                f"The process that trained {folder} ended with the status {self.process.wait()}. "
                "Repeat the command to resume. With --set Study.workers=1, one process trains all runs."
            ) from None
        if failure:
            raise failure

    def stop(self) -> None:
        """Ask it to save the run that it is training, and to exit."""
        with suppress(BrokenPipeError):
            self.process.stdin.close()

    def join(self) -> None:
        """Wait until the process has exited and its output has been shown."""
        self.process.wait()
        self.relay.join(timeout=5)
        self.process.stdout.close()

    def _show_output(self) -> None:
        """Pass the process's output on in whole lines, which appear above this process's own progress bar."""
        with open(self.process.stderr.fileno(), encoding="utf-8", errors="replace", closefd=False) as lines:
            for line in filter(None, map(str.rstrip, lines)):
                tqdm.write(line, sys.stderr)
        self.process.stderr.close()


def _send(value: object, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(value))
    pipe.flush()


def _serve(processes: int, level: int) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # for whatever a component prints
    logger = logging.getLogger("cafm")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(level)
    tasks: SimpleQueue[Task | None] = SimpleQueue()
    threading.Thread(target=_listen, args=[tasks], daemon=True).start()
    with sharing_threads(processes):
        while task := tasks.get():
            try:
                task(World(CPU))
                _send(None, replies)
            except (Diverged, Interrupted, OSError) as error:
                _send(error, replies)
            except UsageError as error:
                _send(UsageError(error.message), replies)


def _listen(tasks: SimpleQueue[Task | None]) -> None:
    """Read tasks until the pipe closes, which it does however the study ends. Then make the run save and stop."""
    with suppress(EOFError), os.fdopen(os.dup(sys.stdin.fileno()), "rb") as pipe:
        while True:
            tasks.put(pickle.load(pipe))
    tasks.put(None)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    import_module("cafm.training.run")  # while the study is still busy with its first run
    _serve(*map(int, sys.argv[1:]))
