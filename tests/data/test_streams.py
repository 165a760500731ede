import json

import pytest

from cafm import UsageError
from cafm.data import digest, streams
from tests.data.helpers import everything, flat, numbers_in, pack, read, shards, write_shards


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_SAMPLES", 7)


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
@pytest.mark.parametrize("ranges", [True, False])
def test_dropped_connections_change_nothing(server, monkeypatch, suffix, ranges):
    monkeypatch.setattr(digest, "map_in_threads", map)  # the failures below come in a fixed order
    write_shards(server.folder, [10, 14, 8], suffix)
    data = f"{server.url}/{{000..002}}{suffix}?signed=1"
    expected, _ = read(shards(data, classes=5, stream=True), 16)
    assert sorted(flat(expected[:8])) == sorted(flat(expected[8:])) == list(range(32))
    server.ranges, calm = ranges, server.requests
    server.limit = lambda n: [150, None, 333, 1 << 30][n % 4]
    assert read(shards(data, classes=5, stream=True), 16)[0] == expected
    assert server.requests > 3 * calm


def test_retries_are_bounded_and_errors_name_the_shard(server):
    write_shards(server.folder, [40, 4])
    server.ranges = False  # so the shards are streamed
    with pytest.raises(UsageError, match=r"Shards\.classes"):
        read(shards(f"{server.url}/000.tar"), 1)
    with pytest.raises(UsageError, match=r"002\.tar cannot be fetched: HTTP Error 404"):
        read(shards(f"{server.url}/{{000..002}}.tar", classes=5), 20)
    shard = server.folder / "001.tar"
    shard.write_bytes(shard.read_bytes()[:4096])
    with pytest.raises(UsageError, match=r"001\.tar is cut"):
        read(shards(f"{server.url}/{{000..001}}.tar", classes=5), 20)
    server.requests, server.limit = 0, lambda _: 0
    with pytest.raises(UsageError, match=r"000\.tar failed 4 times") as raised:
        read(shards(f"{server.url}/000.tar?secret", classes=5), 1)
    assert server.requests == 1 + 4 and "secret" not in str(raised.value)  # the first asks for ranges


def test_a_packed_folder_is_served_and_packed_again_by_its_url(server):
    assert (
        pack(write_shards(server.folder / "raw", [12]), server.folder / "p", "--size=8", "--shard-size=5")
        == 0
    )
    assert shards(f"{server.url}/p").info == shards(server.folder / "p").info
    assert pack(f"{server.url}/p/", server.folder / "again") == 0
    assert sorted(numbers_in(everything(server.folder / "again"))) == list(range(12))
    (server.folder / "p").rename(server.folder / "signed")
    assert sorted(numbers_in(everything(f"{server.url}/signed/?key=1"))) == list(range(12))
    assert shards(f"{server.url}/signed/shard-000000.tar?key=1").info.count == 5


@pytest.mark.parametrize(("workers", "stop"), [(0, 0), (0, 1), (0, 7), (0, 9), (2, 5)])
def test_resuming_is_exact(tmp_path, workers, stop):
    write_shards(tmp_path, [10, 14, 9], ".tar.gz", corrupt={3})
    expected, _ = read(shards(tmp_path, workers=workers, max_corrupt=0.1), 20)
    _, state = read(shards(tmp_path, workers=workers, max_corrupt=0.1), stop)
    saved = json.loads(json.dumps([state]))
    resumed, _ = read(shards(tmp_path, workers=1, max_corrupt=0.1), 20 - stop, step=stop, saved=saved)
    assert resumed == expected[stop:] and 3 not in flat(expected)


@pytest.mark.parametrize("counts", [[8, 8, 8, 8], [32]])
def test_ranks_share_an_epoch_and_may_change(tmp_path, counts):
    source = shards(write_shards(tmp_path, counts, ".tar.xz"))
    (first, state), (second, other) = (read(source, 8, rank=rank, ranks=2) for rank in (0, 1))
    assert sorted(flat(first + second)) == list(range(32))
    assert sorted(flat(read(source, 8, step=8, saved=[state, other])[0])) == list(range(32))


def test_a_cut_compressed_shard_is_named(tmp_path):
    shard = write_shards(tmp_path, [40], ".tar.gz") / "000.tar.gz"
    shard.write_bytes(shard.read_bytes()[:-6])
    with pytest.raises(UsageError, match=r"000\.tar\.gz is cut"):
        read(shards(tmp_path, classes=5), 20)
