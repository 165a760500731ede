"""Whatever ends the wait for a batch, the position can be saved and the readers stopped."""

import json
import os
import signal
import threading
from contextlib import closing, contextmanager

import pytest
import torch

from cafm import UsageError
from cafm.core.contracts.data import Cursor
from cafm.data import indexed, streams
from cafm.data.samples import Decoder
from tests.data.helpers import numbers_in, read, shards, write_shards


class Stop(BaseException):
    pass


@pytest.fixture(autouse=True)
def small_blocks_and_real_workers(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_SAMPLES", 3)
    monkeypatch.setattr(indexed, "MEMORY_BYTES", 0)


@contextmanager
def stopped_by_a_signal(after):
    def stop(*_):
        raise Stop

    earlier = signal.signal(signal.SIGUSR2, stop)
    timer = threading.Timer(after, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR2))
    try:
        with pytest.raises(Stop):
            timer.start()
            yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGUSR2, earlier)


def assert_resumes(source, served, state, expected, **cursor):
    cursor |= {"step": len(served), "saved": json.loads(json.dumps([state]))}
    assert served + read(source, len(expected) - len(served), **cursor)[0] == expected


@pytest.mark.parametrize(("workers", "stream"), [(0, True), (2, True), (0, False), (2, False)])
def test_a_signal_during_a_stalled_download_leaves_the_position(server, large, workers, stream):
    write_shards(server.folder, [14] * 6)
    source = shards(f"{server.url}/{{000..005}}.tar", classes=5, workers=workers, stream=stream)
    expected, _ = read(source, 24)
    released, answered = threading.Event(), server.requests
    server.intercept = lambda _: server.requests >= answered + 3 and released.wait()
    batches, served = source.batches(Cursor(0, 4)), []
    try:
        with stopped_by_a_signal(after=1):
            while True:
                served.append(numbers_in(next(batches)))
        state = batches.state()
        batches.close()  # the server is still silent
        assert not any(worker.is_alive() for worker in getattr(batches.iterator, "_workers", ()))
    finally:
        released.set()
    server.intercept = lambda _: False
    assert len(served) < 24 and batches.state() == state
    assert_resumes(source, served, state, expected)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("fault", ["cut shard", "corrupt samples"])
def test_a_fatal_error_leaves_the_position(tmp_path, workers, fault):
    counts = [14] * 4
    source = shards(write_shards(tmp_path, counts, ".tar.gz"), classes=5, workers=workers, max_corrupt=0)
    expected, _ = read(source, 20)
    if fault == "cut shard":
        (tmp_path / "003.tar.gz").write_bytes((tmp_path / "003.tar.gz").read_bytes()[:-6])
    else:
        write_shards(tmp_path, counts, ".tar.gz", corrupt={54})
    served = []
    with closing(source.batches(Cursor(0, 4))) as batches:
        with pytest.raises(UsageError, match=r"003\.tar\.gz"):
            while True:
                served.append(numbers_in(next(batches)))
        with pytest.raises(UsageError, match="stopped by an error"):
            next(batches)
        state = batches.state()
    write_shards(tmp_path, counts, ".tar.gz")
    assert served
    assert_resumes(source, served, state, expected, accept_changes=fault == "corrupt samples")


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
@pytest.mark.parametrize(("owner", "method"), [(Decoder, "__call__"), (torch.Tensor, "share_memory_")])
def test_any_failure_in_a_worker_is_a_message(tmp_path, monkeypatch, suffix, owner, method):
    def fail(*_):
        raise RuntimeError("no space left")

    source = shards(write_shards(tmp_path, [9], suffix), workers=1)
    monkeypatch.setattr(owner, method, fail)
    with pytest.raises(UsageError, match=r"^A process that reads the data failed \(RuntimeError: no space"):
        read(source, 1)


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_a_killed_worker_is_a_message_from_the_next_batches(tmp_path, suffix):
    with closing(shards(write_shards(tmp_path, [9], suffix), workers=1).batches(Cursor(0, 4))) as batches:
        next(batches)
        state, (worker,) = batches.state(), batches.iterator._workers
        os.kill(worker.pid, signal.SIGKILL)
        worker.join()  # torch's own handler would raise here
        with pytest.raises(UsageError, match="A process that reads the data failed"):
            while True:
                next(batches)
                state = batches.state()
        assert batches.state() == state
