"""Shards in S3, Cloud Storage and the Hub."""

import logging
import shutil
import sys

import fsspec
import pytest

from cafm import UsageError
from cafm.data.locate import locate
from cafm.data.storage import download, filesystems, pieces
from cafm.data.storage.download import open_remote
from cafm.data.storage.routes import Routes
from tests.data.helpers import everything, flat, numbers_in, pack, read, shards, write_shards


def test_a_store_gives_the_batches_of_the_local_files(store, tmp_path, large):
    raw = write_shards(tmp_path / "raw v1.0", [7, 20, 3])
    address, local = store.upload(raw), shards(raw)
    for data in (address, f"{address}/*.tar", f"{address}/{{000..002}}.tar"):
        assert shards(data, stream=False).info == local.info
    assert read(shards(address, stream=False, workers=2), 9)[0] == read(local, 9)[0]
    assert read(shards(address, stream=True, classes=5), 9)[0] == read(shards(raw, stream=True), 9)[0]


def test_a_pack_is_found_in_a_store_and_packed_again(store, tmp_path):
    assert pack(write_shards(tmp_path / "raw", [12]), tmp_path / "a" / "p", "--size=8", "--shard-size=5") == 0
    address = store.upload(tmp_path / "a")
    assert shards(f"{address}/p").info == shards(f"{address}/*").info == shards(tmp_path / "a" / "p").info
    assert pack(f"{address}/p/", tmp_path / "again") == 0
    assert sorted(numbers_in(everything(tmp_path / "again"))) == list(range(12))


def test_denied_and_missing_data_are_short_messages(store, tmp_path, caplog):
    address = store.upload(write_shards(tmp_path / "raw", [3]))
    for data in (store.denied, f"{store.denied}/*.tar", f"{store.denied}/0.tar"):
        with pytest.raises(
            UsageError, match=r"^Access to .* is denied: .*Check|make sure you are auth"
        ) as raised:
            everything(data)
        assert len(str(raised.value)) < 400
    for data in (f"{address}/001.tar", f"{address}x", f"{address}/*.tgz"):
        with pytest.raises(UsageError, match=r"does not exist|no shards"):
            everything(data)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_file_that_is_replaced_while_it_is_read_is_noticed(store, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "BUFFER_BYTES", 16)
    (tmp_path / "d").mkdir()
    (tmp_path / "d" / "file").write_bytes(b"a" * 1000)
    with open_remote(f"{store.upload(tmp_path / 'd')}/file") as file:
        assert file.read(4) == b"aaaa"
        (tmp_path / "d" / "file").write_bytes(b"b" * 1000)
        store.upload(tmp_path / "d")
        with pytest.raises(UsageError, match="changed while it was read"):
            file.read()


def test_only_small_data_on_the_hub_is_indexed_by_default(tmp_path, store, large, caplog):
    address = store.upload(write_shards(tmp_path / "raw", [5]))
    streamed = read(shards(address, classes=5), 1)[1] is not None
    assert streamed == address.startswith("hf://") == ("limits the number of requests" in caplog.text)


@pytest.mark.parametrize("stream", [False, True])
def test_dropped_connections_to_s3_change_nothing(s3, tmp_path, large, monkeypatch, stream):
    monkeypatch.setattr(pieces, "MAX_GAP_BYTES", 0)
    raw = write_shards(tmp_path / "raw", [7, 9])
    address, s3.server.drop_every = s3.upload(raw), 3
    assert read(shards(address, classes=5, stream=stream), 4)[0] == read(shards(raw, stream=stream), 4)[0]
    assert s3.server.dropped


@pytest.mark.parametrize("refused", [False, True])
def test_ranges_of_s3_use_signed_urls_unless_those_are_refused(s3, tmp_path, monkeypatch, refused):
    monkeypatch.setattr(pieces, "MAX_GAP_BYTES", 0)
    monkeypatch.setattr(pieces, "CONCURRENCY", 2)
    data, s3.server.refuse_signed = bytes(range(100)), refused
    s3.put("a b+c%20é", data)
    wanted = [pieces.Piece(f"{s3.url}/a b+c%20é", start, start + 5) for start in range(0, 100, 10)]
    assert pieces.fetch_pieces(wanted, Routes()) == {piece: data[piece.start : piece.end] for piece in wanted}
    assert s3.server.signed == (2 if refused else 10) and s3.server.requests == 10


def test_missing_credentials_are_named(s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    fsspec.config.conf["s3"]["skip_instance_cache"] = True
    with pytest.raises(UsageError, match=r"Unable to locate credentials.*FSSPEC_S3_ANON"):
        everything(s3.url)


def test_a_partly_packed_folder_in_a_store_is_refused(s3, tmp_path):
    (write_shards(tmp_path / "raw", [3]) / ".packing").mkdir()
    (tmp_path / "raw" / ".packing" / "0.json").write_text("{}")
    with pytest.raises(UsageError, match="only partly packed"):
        locate(s3.upload(tmp_path / "raw"))


def test_any_other_file_system_of_fsspec_works(tmp_path, large):
    raw = write_shards(tmp_path / "raw", [7, 9])
    fsspec.filesystem("memory").put(str(raw), f"/{tmp_path.name}", recursive=True)
    shutil.move(raw / "001.tar", tmp_path)
    mixed = shards(f"memory://{tmp_path.name}/000.tar::{tmp_path}/001.tar")
    assert flat(read(mixed, 4)[0]) == flat(read(shards(f"{raw}::{tmp_path}/001.tar"), 4)[0])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("pipe:touch sprung", "not pipe: addresses"),
        ("pipe://touch sprung", "not pipe: addresses"),
        ("simplecache::memory://a/0.tar", "not simplecache: addresses"),
        (["memory://a::dask://0.tar"], "chains several addresses"),
        *((f"{name}://a/0.tar", f"not {name.lower()}: addresses") for name in ("dask", "HDFS", "filecache")),
        *((f"{name}://a/0.tar", f"not {name}: addresses") for name in ("reference", "dvc", "generic", "zip")),
        ("s3://key:SECRET@bucket/0.tar", "cannot hold a user, a password or a query"),
        ("az://container/0.tar?sig=SECRET", "cannot hold a user, a password or a query"),
        ("s4://bucket/0.tar", "no known kind of address"),
        ("oci://bucket/0.tar", "needs another package: Install ocifs"),
        ("https://127.0.0.1:9/train.parquet", "cafm pack"),
    ],
)
def test_refused_addresses(monkeypatch, data, message):
    monkeypatch.setitem(sys.modules, "ocifs", None)
    monkeypatch.setattr(fsspec, "url_to_fs", lambda *_, **__: pytest.fail("a client was made"))
    with pytest.raises(UsageError, match=message) as raised:
        locate(data)
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize("protocol", ["s3", "gs", "hf"])
def test_a_missing_extra_is_named(monkeypatch, protocol):
    module, extra = filesystems.SERVICES[protocol]
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=f"needs the package {module}. Install cafm's `{extra}` extra"):
        locate(f"{protocol}://a/b/c")
