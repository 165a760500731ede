"""A pack into a folder that has been used before."""

import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from cafm.data.packing.items import PackingOrder
from tests.data.helpers import encoded, everything, pack, pack_two_shards, write_files, write_shards

FIXTURES = Path(__file__).parents[2] / "fixtures"
OPTIONS = ("--size=4", "--shard-size=2")


def bitmap(level):
    """Files of one size."""
    return encoded(Image.new("L", (4, 4), level), "BMP")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    files = {f"{n}.bmp": bitmap(10 * n) for n in range(7)} | {"bad.bmp": b"no", "notes.pdf": b""}
    return write_files(tmp_path / "in", files)


@pytest.fixture
def whole(source, tmp_path):
    assert pack(source, tmp_path / "whole", *OPTIONS) == 0
    return tmp_path / "whole"


@pytest.fixture
def half(source, tmp_path):
    pack_two_shards(source, tmp_path / "half", *OPTIONS)
    return tmp_path / "half"


def test_a_copy_of_the_source_with_other_dates_is_the_same_source(source, whole, half, tmp_path):
    copy = shutil.copytree(source, tmp_path / "copy")
    for path in copy.iterdir():
        os.utime(path, (0, 0))
    assert pack(copy, whole, *OPTIONS) == pack(copy, half, *OPTIONS) == 0
    assert contents(half) == contents(whole)


def test_other_content_of_the_same_size_and_date_is_another_source(source, whole, half, capsys):
    for path in source.glob("?.bmp"):
        status = path.stat()
        path.write_bytes(bitmap(200))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    for folder in (whole, half):
        assert pack(source, folder, *OPTIONS) == 2 and "other images" in capsys.readouterr().err


def test_a_pack_of_version_1_is_still_known_by_its_dates(source, whole, monkeypatch):
    manifest = json.loads((whole / "manifest.json").read_text())
    manifest["version"], manifest["preprocessing"]["source_checksum"] = 1, "dates"
    (whole / "manifest.json").write_text(json.dumps(manifest))
    assert pack(source, whole, *OPTIONS) == 2
    monkeypatch.setattr(PackingOrder, "dated_checksum", "dates")
    assert pack(source, whole, *OPTIONS) == 0


@pytest.mark.parametrize(
    ("suffix", "checksum"),  # as cafm 0.1.0 wrote them for these shards
    [(".tar", "cd54ddbb8e7acf8dab74f6cc71b07d53"), (".tar.gz", "99aa04f54d1d2441fa66b50d73617ab1")],
)
def test_a_pack_of_version_1_knows_the_shards_that_it_was_made_of(tmp_path, suffix, checksum):
    source, out = FIXTURES / "foreign-shards" / f"*{suffix}", tmp_path / "out"
    assert pack(source, out, "--size=8") == 0
    manifest = json.loads((out / "manifest.json").read_text())
    manifest["version"], manifest["preprocessing"]["source_checksum"] = 1, checksum
    (out / "manifest.json").write_text(json.dumps(manifest))
    assert pack(source, out, "--size=8") == 0
    assert pack(write_shards(tmp_path / "other", [4, 2], suffix), out, "--size=8") == 2


@pytest.mark.parametrize(
    "name", ["shard-000000.tar", "shard-000003.tar", "unreadable.txt", "skipped.txt", "manifest.json"]
)
def test_a_file_that_the_pack_did_not_write_is_left_alone(source, whole, half, name):
    (half / name).write_text('{"mine": 1}')
    assert pack(source, half, *OPTIONS) == 2 and (half / name).read_text() == '{"mine": 1}'
    (half / name).unlink()
    assert pack(source, half, *OPTIONS) == 0 and contents(half) == contents(whole)


def test_a_users_own_hidden_folder_is_left_alone(source, tmp_path):
    out = write_files(tmp_path / "out", {".packing/list.txt": "socks"})
    assert pack(source, out, *OPTIONS) == 2 and (out / ".packing/list.txt").read_text() == "socks"


def test_damage_and_leftovers_of_an_interrupted_pack_are_mended(source, whole, half):
    receipt, shard = half / ".packing/0.json", half / "shard-000001.tar"
    receipt.write_text(receipt.read_text().replace('"count": ', '"count": 1'))
    shard.write_bytes(shard.read_bytes()[:1500])
    write_files(half, {".77.partial.manifest.json": "{", ".packing/scratch/shard": "x"})
    assert pack(source, half, *OPTIONS) == 0 and contents(half) == contents(whole)
    assert len(everything(half)) == 7
