"""Packing from a store or a server, and the index that a large pack stores for remote readers."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from cafm import UsageError
from cafm.data import access, remote_index
from tests.data.helpers import everything, numbered_png, pack, read, shards, write_files, write_shards
from tests.data.servers import Hub

FIXTURES = Path(__file__).parents[2] / "fixtures"


def packed(source, out, *options):
    assert pack(source, out, *options) == 0
    return shards(out).info


def test_a_folder_of_images_in_a_store_gives_the_local_pack(store, tmp_path):
    files = {f"{['cat', 'sea lion'][n % 2]}/{n}.png": numbered_png(n) for n in range(4)}
    photos = write_files(tmp_path / "photos", files | {"cat/0.txt": "first"})
    expected = packed(photos, tmp_path / "local", "--size=8")
    assert packed(store.upload(photos), tmp_path / "remote", "--size=8") == expected
    assert not (tmp_path / "remote" / ".packing").exists()


@pytest.mark.parametrize("store", ["hf"], indirect=True)
def test_the_hub_does_not_list_a_folder_anew_for_each_file(store, tmp_path, monkeypatch):
    listed, entry = [], Hub.entry
    monkeypatch.setattr(Hub, "entry", lambda self, path: listed.append(path) or entry(self, path))
    photos = write_files(tmp_path / "photos", {f"cat/{n}.png": numbered_png(n) for n in range(60)})
    assert packed(store.upload(photos), tmp_path / "out", "--size=8").count == 60
    assert len(listed) < 4 * 60


def test_a_folder_is_listed_again_within_one_process(store, tmp_path):
    for count in (2, 3):
        photos = write_files(tmp_path / "photos", {f"cat/{n}.png": numbered_png(n) for n in range(count)})
        assert packed(store.upload(photos), tmp_path / f"out{count}", "--size=8").count == count


def test_an_array_on_a_server_brings_its_labels(server, tmp_path, capsys):
    (tmp_path / "signed").mkdir()
    np.save(tmp_path / "signed/a_images.npy", np.arange(256, dtype=np.uint8).reshape(4, 8, 8))
    address = f"{server.url}/signed/a_images.npy?key=1"
    assert packed(address, tmp_path / "plain").classes == 0
    said = capsys.readouterr().err
    assert "No file of labels is used" in said and "key=1" not in said
    np.save(tmp_path / "signed/a_labels.npy", [0, 1, 2, 1])
    assert packed(address, tmp_path / "remote") == packed(
        tmp_path / "signed/a_images.npy", tmp_path / "local"
    )
    assert shards(tmp_path / "remote").info.classes == 3


def test_folders_that_cannot_be_packed(s3, tmp_path, capsys):
    write_shards(tmp_path / "set" / "train", [2])
    address = s3.upload(tmp_path / "set")
    s3.put("odd/../escaped.png", numbered_png(0))
    for source, message in (
        (address, f"as in {address}/train"),
        ("s3://denied/photos", "Access to s3://denied/photos is denied"),
        (f"{s3.url}/odd", "a name that no local file can have"),
    ):
        assert pack(source, tmp_path / "out", "--size=8") == 2
        assert message in capsys.readouterr().err
    assert not list(tmp_path.rglob("escaped.png"))


def test_a_large_pack_is_read_without_downloading_its_shards(server, tmp_path, large, monkeypatch):
    raw = write_shards(tmp_path / "raw", [12])
    expected = packed(raw, tmp_path / "p", "--size=8", "--shard-size=5")
    stored = (tmp_path / "p/index.zip").read_bytes()
    (tmp_path / "p/index.zip").unlink()
    assert pack(raw, tmp_path / "p", "--size=8", "--shard-size=5") == 0
    assert (tmp_path / "p/index.zip").read_bytes() == stored
    monkeypatch.setattr(access, "SCAN_BYTES", 0)
    monkeypatch.delattr(remote_index, "copy_remote")
    source = shards(f"{server.url}/p")
    assert source.info == expected and read(source, 6) == read(shards(tmp_path / "p"), 6)
    shutil.copy(tmp_path / "p/shard-000000.tar", tmp_path / "p/shard-000001.tar")
    with pytest.raises(UsageError, match=r"shard-000001\.tar does not have the checksum"):
        everything(f"{server.url}/p")


@pytest.mark.parametrize("damaged", [False, True])
def test_a_stored_index_of_version_1_is_used_unless_it_is_damaged(server, tmp_path, large, caplog, damaged):
    folder = shutil.copytree(FIXTURES / "shards-v2", tmp_path / "p")
    stored = (FIXTURES / "index-v1.zip").read_bytes()
    (folder / "index.zip").write_bytes(stored[:110] + bytes(8) + stored[118:] if damaged else stored)
    assert read(shards(f"{server.url}/p"), 3) == read(shards(folder), 3)
    assert ("index.zip is damaged" in caplog.text) == damaged
