"""Reading shards from a web server on this machine, against a stock WebDataset pipeline."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from cafm.cli.bench.measure import in_turns
from cafm.core.contracts.data import Cursor
from cafm.core.registry import make
from cafm.data import index, remote_index
from cafm.data.storage import pieces

# Serves a folder with byte ranges on a free port, which it prints, until its input is closed.
SERVER = """
import socket, sys, threading
from aiohttp import web
app = web.Application()
app.router.add_static("/", sys.argv[1])
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
threading.Thread(target=lambda: web.run_app(app, sock=listener, print=None, handle_signals=False), daemon=True).start()
sys.stdin.read()
"""
WAYS: dict[str, dict[str, Any]] = {
    "streamed": {"stream": True},
    "by index": {"stream": False},
    "from the cache": {"stream": False, "cache_gb": 100},
}


def compare(
    shard: Path, steps: int, batch: int, rounds: int, stock: Callable[[str], Iterable[Any]]
) -> dict[str, float]:
    """Measure the samples per CPU second of each way to read a shard of `steps` batches, and of `stock`.

    The time is that of the reading process and its children, without the server's. Reading by index is measured
    at its worst, as in data of any size: each sample takes a request of its own.
    """

    def ours(source: Any) -> float:
        with closing(source.batches(Cursor(0, batch))) as batches:
            _seconds(islice(batches, steps))  # what is read ahead here makes up for what is at the end
            seconds = _seconds(islice(batches, steps))
        time.sleep(0.2)  # the last chunk that is fetched ahead must not count for the next reader
        return seconds

    with (
        _serving(shard.parent) as url,
        mock.patch.dict(os.environ, no_proxy="127.0.0.1"),
        mock.patch.object(index, "WHOLE_BYTES", 0),
        mock.patch.object(remote_index, "CHUNK_BYTES", shard.stat().st_size // 8),
        mock.patch.object(pieces, "MAX_GAP_BYTES", -1),
    ):
        timers = {
            way: partial(ours, make("Shards", path=url, workers=0, **more)) for way, more in WAYS.items()
        }
        theirs = {"stock": lambda: _seconds(stock(f"{url}/{shard.name}"))}
        times = in_turns(f"Reading {shard.parent.name} from a server", timers | theirs, rounds + 1)
    return {name: steps * batch / median(values[1:]) for name, values in times.items()}


def _seconds(batches: Iterable[Any]) -> float:
    def now() -> float:
        used = os.times()
        return time.process_time() + used.children_user + used.children_system  # WebDataset runs curl

    start = now()
    for _ in batches:
        pass
    return now() - start


@contextmanager
def _serving(folder: Path) -> Iterator[str]:
    command = [sys.executable, "-c", SERVER, str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"
