"""A shard that is replaced is noticed, whether or not the cache holds a copy of the earlier one."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cafm import UsageError
from cafm.cli import main
from cafm.core.contracts.data import Cursor
from cafm.data import digest
from cafm.data.locate import locate
from cafm.data.manifest import Shard
from cafm.data.storage.cache import RemoteShard, ShardCache
from cafm.data.storage.download import status_of
from tests.data.helpers import everything, numbers_in, pack, read, shards, write_shards
from tests.helpers import SHORT


@pytest.fixture(params=["small", "large", "stream"])
def settings(request, monkeypatch):
    """Each way to read through the cache. Only the first and the last shard are looked at before a run."""
    monkeypatch.setattr(digest, "PROBED_SHARDS", 2)
    monkeypatch.setattr("cafm.components.shards.PROBED", 1)
    if request.param == "large":
        request.getfixturevalue("large")
    return {"cache_gb": 1, "stream": request.param == "stream"}


def packed(folder, value):
    np.save(folder.with_suffix(".npy"), np.arange(48, dtype="f4").reshape(6, 8) + value)
    assert pack(folder.with_suffix(".npy"), folder, "--shard-size=2") == 0
    return folder


@pytest.mark.parametrize("number", [1, 2])
def test_a_packed_shard_is_refused_although_its_original_is_cached(server, settings, number):
    folder, other = packed(server.folder / "a", 0), packed(server.folder / "b", 100)
    expected, name = everything(f"{server.url}/a", **settings)["x"], f"shard-00000{number}.tar"
    original = (folder / name).read_bytes()
    shutil.copy(other / name, folder / name)
    with pytest.raises(UsageError, match=f"{name} .*was replaced"):
        everything(f"{server.url}/a", **settings)
    (folder / name).write_bytes(original)
    assert everything(f"{server.url}/a", **settings)["x"].equal(expected)


def test_a_pack_that_is_replaced_whole_is_read_anew(server, settings):
    packed(server.folder / "a", 0)
    before = shards(f"{server.url}/a", **settings)
    assert min(batch["x"].min() for batch in before.once()) == 0
    shutil.copytree(packed(server.folder / "b", 100), server.folder / "a", dirs_exist_ok=True)
    assert everything(f"{server.url}/a", **settings)["x"].min() == 100
    assert shards(f"{server.url}/a", **settings).info.digest != before.info.digest


def test_a_store_is_asked_again_within_one_process(store, tmp_path, settings):
    folder, other = write_shards(tmp_path / "a", [4]), write_shards(tmp_path / "b", [4, 4])
    address = store.upload(folder)
    for data in (address, f"{address}/000.tar"):
        assert numbers_in(everything(data, classes=5, **settings)) == [0, 1, 2, 3]
    assert shards(address, classes=5, **settings).info  # the client now remembers the folder's listing
    shutil.copy(other / "001.tar", folder / "000.tar")
    if address.startswith("s3"):
        store.upload(folder)
    assert numbers_in(everything(f"{address}/000.tar", classes=5, **settings)) == [4, 5, 6, 7]


def test_the_clients_of_other_threads_forget_their_listings_too(store, tmp_path):
    address = f"{store.upload(write_shards(tmp_path / 'a', [4]))}/000.tar"
    with ThreadPoolExecutor(1) as thread:
        before = thread.submit(status_of, address).result()
        store.upload(write_shards(tmp_path / "a", [3]))
        locate(address)
        assert thread.submit(status_of, address).result().version != before.version


def test_a_copy_is_never_kept_under_an_earlier_version(server):
    (server.folder / "a").write_text("old")
    shard = RemoteShard.of(Shard(f"{server.url}/a"))
    (server.folder / "a").write_text("new")
    assert ShardCache(100).fetch(shard) is None


def test_shards_that_only_their_queries_tell_apart_are_not_confused(server, settings):
    def by_query(handler):
        if name := "get.php" in handler.path and handler.path.partition("?file=")[2]:
            handler.answer(name)
        return name

    write_shards(server.folder, [4, 4])
    server.intercept, server.etags, server.date = by_query, False, "Mon, 04 Jan 2021 12:00:00 GMT"
    data = f"{server.url}/get.php?file={{000..001}}.tar"
    assert numbers_in(everything(data, classes=5, **settings)) == list(range(8))


@pytest.mark.parametrize("place", ["disk", "server", "cache"])
@pytest.mark.parametrize("change", ["all", "last label"])
def test_a_stream_remembers_the_shards_that_it_has_read(server, monkeypatch, place, change):
    monkeypatch.setattr(digest, "PROBED_SHARDS", 2)
    folder = write_shards(server.folder, [4, 4, 4])
    data = f"{folder if place == 'disk' else server.url}/{{000..002}}.tar"
    options = {"classes": 5, "stream": True, "cache_gb": int(place == "cache")}
    running = shards(data, **options).batches(Cursor(0, 4))
    for _ in range(3):
        next(running)
    saved = json.loads(json.dumps([running.state()]))
    assert len(read(shards(data, **options), 9, step=3, saved=saved)[0]) == 9
    if change == "all":
        shutil.copy(folder / "000.tar", folder / "001.tar")
    else:
        head, _, tail = (folder / "001.tar").read_bytes().rpartition(b"2" + bytes(511))
        (folder / "001.tar").write_bytes(head + b"3" + bytes(511) + tail)
    refusal = r"001\.tar has changed since this run first read it"
    with pytest.raises(UsageError, match=refusal):
        [next(running) for _ in range(12)]
    running.close()
    for ranks in (1, 2):
        with pytest.raises(UsageError, match=refusal):
            read(shards(data, **options), 24, step=3, saved=saved, ranks=ranks)


def test_a_run_goes_on_with_a_changed_stream_only_if_that_is_accepted(server, monkeypatch, capsys):
    monkeypatch.setattr(digest, "PROBED_SHARDS", 2)
    folder = write_shards(server.folder / "data", [8, 8, 8], ".tar.gz")
    settings = [*SHORT, f"DATA={server.url}/data/{{000..002}}.tar.gz", "Shards.classes=5", "Shards.workers=0"]

    def train(steps, *options):
        bindings = (f"--set={text}" for text in [*settings, f"STEPS={steps}"])
        return main(["train", "--gin=gin/small/fm.gin", f"--out={server.folder}/run", *bindings, *options])

    assert train(4) == 0
    shutil.copy(folder / "000.tar.gz", folder / "001.tar.gz")
    assert train(12) == 2 and "001.tar.gz has changed" in capsys.readouterr().err
    assert train(12, "--accept=DATA") == 0 and train(20) == 0
