"""Remote shards that are read by index, and their local copies."""

import json
import os
import shutil
import time
import urllib.request
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cafm import UsageError
from cafm.core.contracts.data import Cursor
from cafm.data import access, remote_index
from cafm.data.manifest import Shard
from cafm.data.storage import pieces, retries
from cafm.data.storage.cache import RemoteShard, ShardCache
from cafm.data.storage.pieces import Piece, merged
from tests.data.helpers import (
    everything,
    flat,
    numbered_png,
    numbers_in,
    read,
    shards,
    write_shards,
    write_tar,
)


@pytest.fixture(autouse=True)
def small_requests(large, monkeypatch):
    monkeypatch.setattr(pieces, "MAX_GAP_BYTES", 2048)
    monkeypatch.setattr(remote_index, "CHUNK_BYTES", 20_000)


def copies():
    return sorted(Path(os.environ["CAFM_CACHE"], "shards").glob("[!.]*"))


def test_any_ranks_and_workers_resume_in_the_local_order(server):
    folder = write_shards(server.folder, [7, 20, 3], corrupt={11})
    data, local = f"{server.url}/{{000..002}}.tar?sig=1", shards(folder, max_corrupt=0.1)
    expected, _ = read(local, 20)
    assert shards(data).info == local.info
    assert read(shards(data, max_corrupt=0.1, workers=2), 20) == (expected, None)
    halves = [read(shards(data, max_corrupt=0.1), 15, step=5, rank=r, ranks=2)[0] for r in (0, 1)]
    assert [a + b for a, b in zip(*halves, strict=True)] == expected[5:]
    assert numbers_in(everything(data, max_corrupt=0.1)) == [n for n in range(30) if n != 11]


def test_scattered_files_and_buckets_work_as_on_a_disk(server):
    images = [(f"{n}.png", numbered_png(n, (32, 32 + 32 * (n % 2)))) for n in range(12)]
    tar = write_tar(server.folder / "a.tar", [*images, *((f"{n}.txt", b"number %d" % n) for n in range(12))])
    remote, local = (shards(data, size=64, buckets=True) for data in (f"{server.url}/a.tar", tar))
    assert read(remote, 6)[0] == read(local, 6)[0]
    assert [list(batch["text"]) for batch in remote.once()] == [list(batch["text"]) for batch in local.once()]


def test_drops_errors_and_ignored_ranges_change_nothing(server):
    expected, _ = read(shards(write_shards(server.folder, [10, 14])), 12)
    source = shards(f"{server.url}/{{000..001}}.tar")
    server.limit = lambda n: None if n % 7 == 0 else 3000
    assert read(source, 12)[0] == expected
    server.ranges, server.limit = False, lambda _: 1 << 30
    assert read(source, 12)[0] == expected


def test_the_index_is_built_once_and_follows_a_replaced_shard(server):
    write_shards(server.folder, [60])
    assert shards(f"{server.url}/000.tar?sig=1").info.count == 60
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(remote_index, "copy_remote")
        assert shards(f"{server.url}/000.tar?sig=2").info.count == 60
    write_shards(server.folder, [59])
    assert shards(f"{server.url}/000.tar").info.count == 59


@pytest.mark.parametrize("etags", [True, False])
def test_a_shard_that_changes_during_a_run_is_never_served(server, etags):
    server.etags = etags
    write_shards(server.folder, [20])
    source = shards(f"{server.url}/000.tar")
    assert source.info.count == 20
    shutil.copy(write_shards(server.folder / "other", [20, 20]) / "001.tar", server.folder / "000.tar")
    with pytest.raises(UsageError, match=r"000\.tar was replaced or is damaged"):
        read(source, 1)
    assert min(flat(read(shards(f"{server.url}/000.tar"), 5)[0])) == 20


def test_what_is_streamed_by_default(server, monkeypatch, caplog):
    write_shards(write_shards(server.folder, [8]), [8], ".tar.gz")

    def streams(name="000.tar", **settings):
        return read(shards(f"{server.url}/{name}", classes=5, **settings), 1)[1] is not None

    assert not streams() and streams(stream=True) and streams("000.tar.gz")
    monkeypatch.setattr(access, "SCAN_BYTES", 1000)
    assert streams() and "indexing would first download" in caplog.text and not streams(stream=False)
    server.ranges = False
    assert streams()
    with pytest.raises(UsageError, match="without byte ranges, so it can only be streamed"):
        streams(stream=False)


def test_a_run_that_began_as_a_stream_stays_one(server):
    write_shards(server.folder, [10, 14])
    data = f"{server.url}/{{000..001}}.tar"
    expected, _ = read(shards(data, classes=5, stream=True), 9)
    saved = json.loads(json.dumps([read(shards(data, classes=5, stream=True), 4)[1]]))
    assert read(shards(data, classes=5), 5, step=4, saved=saved)[0] == expected[4:]


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 20_000), st.integers(1, 3000))))
def test_requests_cover_each_piece_once(triples):
    wanted = [Piece(name, start, start + size) for name, start, size in triples]
    requests = merged(wanted)
    assert sorted(piece for request in requests for piece in request.pieces) == sorted(set(wanted))
    for request in requests:
        assert {piece.address for piece in request.pieces} == {request.address}
        assert all(request.start <= piece.start < piece.end <= request.end for piece in request.pieces)


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_cached_shards_are_not_fetched_again(server, suffix):
    expected, _ = read(shards(write_shards(server.folder, [10, 14], suffix)), 12)
    source = shards(f"{server.url}/{{000..001}}{suffix}?sig=SECRET", classes=5, cache_gb=1)
    assert read(source, 12)[0] == expected and len(copies()) == 2
    assert copies()[0].parent.stat().st_mode & 0o077 == 0
    server.limit = lambda _: 0  # only the headers, which say that the shards are the same
    assert read(source, 12)[0] == expected
    cached = Path(os.environ["CAFM_CACHE"]).rglob("*")
    assert not [path for path in cached if path.is_file() and b"SECRET" in bytes(path) + path.read_bytes()]


def test_the_cache_is_filled_while_a_run_reads_ranges(server):
    write_shards(server.folder, [10, 14])
    data = f"{server.url}/{{000..001}}.tar"
    expected, _ = read(shards(data), 6)  # which builds the index
    with closing(shards(data, cache_gb=1).batches(Cursor(0, 4))) as batches:
        assert [numbers_in(next(batches)) for _ in range(6)] == expected
        deadline = time.monotonic() + 30
        while len([path for path in copies() if not path.suffix]) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_a_damaged_copy_is_replaced(server):
    expected, _ = read(shards(write_shards(server.folder, [10])), 5)
    assert shards(f"{server.url}/000.tar", cache_gb=1).info.count == 10
    (copy,) = copies()
    copy.write_bytes(copy.read_bytes().replace(b"IDAT", b"IDAt"))
    assert read(shards(f"{server.url}/000.tar", cache_gb=1), 5)[0] == expected


def test_the_cache_keeps_its_limit_and_drops_only_what_earlier_runs_used(server):
    for name in "abcd":
        (server.folder / name).write_bytes(name.encode() * 100)
    a, b, c, d = (RemoteShard.of(Shard(f"{server.url}/{name}")) for name in "abcd")

    def fetched(cache, *wanted):
        for shard in wanted:
            if copy := cache.fetch(shard):
                copy.close()
        return "".join(sorted(path.read_text()[0] for path in copies()))

    assert fetched(ShardCache(250), a, b, c, d) == "ab"
    (copies()[0].parent / "killed.partial").write_text("x" * 100)
    assert fetched(ShardCache(250), a, c, d) == "ac"
    assert fetched(ShardCache(50), b) == "ac"  # nothing is dropped for a shard that cannot fit
    assert fetched(ShardCache(100), b) == "b"


def test_a_cache_that_cannot_be_written_stops_no_run(server, monkeypatch, caplog):
    expected, _ = read(shards(write_shards(server.folder, [10])), 5)
    monkeypatch.setenv("CAFM_CACHE", str(server.folder / "000.tar" / "unwritable"))
    assert read(shards(f"{server.url}/000.tar", cache_gb=1), 5)[0] == expected
    assert "No more shards are cached" in caplog.text


def test_a_proxy_serves_ranges_too(server, monkeypatch):
    expected, _ = read(shards(write_shards(server.folder, [10])), 5)
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setattr(urllib.request, "_opener", None)  # which keeps the proxies that it first found
    monkeypatch.delattr(pieces, "open_remote")  # which a failed range would need
    assert read(shards("http://127.0.0.1:9/000.tar"), 5)[0] == expected


def test_a_busy_server_is_given_its_time(server, monkeypatch):
    expected, _ = read(shards(write_shards(server.folder, [10])), 5)
    source, slept = shards(f"{server.url}/000.tar"), []
    assert source.info.count == 10

    def refuse(handler):
        if busy := not slept:
            handler.send_response(429)
            handler.send_header("Retry-After", "7")
            handler.end_headers()
        return busy

    server.intercept = refuse
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=slept.append))
    assert read(source, 5)[0] == expected and slept == [7]
