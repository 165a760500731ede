import json
import shutil
from pathlib import Path

import pytest

from cafm import UsageError
from cafm.data.locate import locate
from tests.data.helpers import everything, numbers_in, shards, write_shards

PACKED = Path(__file__).parents[1] / "fixtures" / "shards-v1"


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("d", [0, 1, 2]),
        ("d/*.tar", [0, 1, 2]),
        ("**/00[02].tar", [0, 2]),
        ("d/{001..002}.tar", [1, 2]),
        ("d/002.tar::d/000.tar", [2, 0]),
        (["d/001.tar", "d/001.tar"], [1]),
    ],
)
def test_forms_of_data(tmp_path, monkeypatch, data, expected):
    monkeypatch.chdir(tmp_path)
    (write_shards(tmp_path / "d", [1, 1, 1]) / "._000.tar").touch()
    assert [shard.name for shard in locate(data).shards] == [f"d/{n:03}.tar" for n in expected]


def test_odd_characters_in_a_path_are_literal(tmp_path):
    assert shards(write_shards(tmp_path / "a #1?;[x]{y", [3])).info.count == 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("d/{000..003}.tar", "no shards at d/003.tar"),
        ("digit", "Did you mean digits"),
        (".", "cafm pack"),
        ("pipe:touch x", "not pipe:"),
        ("d/{0..1.tar", "braces"),
        (f"d::{PACKED}", "only one has a manifest"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, data, message):
    monkeypatch.chdir(tmp_path)
    write_shards(tmp_path / "d", [1, 1, 1])
    with pytest.raises(UsageError, match=message):
        locate(data)


@pytest.mark.parametrize("version", ["shards-v1", "shards-v2"])
def test_every_version_of_the_format_opens(version):
    folder = PACKED.with_name(version)
    assert shards(folder).info.class_names == ("even", "odd")
    batch = everything(folder, captions=True)
    assert sorted(zip(numbers_in(batch), batch["label"].tolist(), batch["text"], strict=True)) == [
        (n, n % 2, f"number {n}") for n in range(4)
    ]
    part = shards(folder / "shard-000001.tar").info
    assert (part.count, part.classes) == (2, 2)


def test_the_manifest_exposes_missing_cut_and_newer_data(tmp_path):
    folder = shutil.copytree(PACKED, tmp_path / "copy")
    with pytest.raises(UsageError, match="packed at size 8"):
        everything(folder, size=4)
    (folder / "shard-000001.tar").write_bytes(bytes(1024))
    with pytest.raises(UsageError, match=r"shard-000001\.tar has 1024 bytes"):
        locate(str(folder))
    (folder / "shard-000001.tar").unlink()
    with pytest.raises(UsageError, match=r"shard-000001\.tar is missing"):
        locate(str(folder))
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 99}))
    with pytest.raises(UsageError, match="version 99"):
        locate(str(folder))
