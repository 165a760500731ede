"""Data is known by its content, not by its path."""

import json
import os
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from cafm import UsageError
from cafm.core.contracts.data import Cursor
from cafm.data import digest, index, indexed
from cafm.data.locate import BUILT_IN
from cafm.data.npy import array_bytes
from tests.data.helpers import everything, numbered_png, pack, read, shards, write_shards, write_tar

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """Small data sets are read in full, and large ones only in part."""
    if request.param == "large":
        monkeypatch.setattr(index, "WHOLE_BYTES", 0)


def digest_of(path, **settings):
    return shards(path, **settings).info.digest


def packed(folder, changed=0.0):
    """Three shards of long vectors. `changed` lies in the middle of one, where only a full read finds it."""
    x = np.random.default_rng(0).normal(size=(6, 4096)).astype("f4")
    x[:, 2048] = changed
    np.save(folder.with_suffix(".npy"), x)
    assert pack(folder.with_suffix(".npy"), folder, "--shard-size=2") == 0
    return folder


def overwrite(path, data):
    """As `cp -p` from a file of the same date would."""
    status = path.stat()
    assert len(data) == status.st_size
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # a file system's clock moves in steps
        path.write_bytes(data)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("name", ["shards-v1", "shards-v2"])
def test_digests_stay_as_runs_have_recorded_them(name):
    assert digest_of(FIXTURES / name) == "ca78770b718c998cf1a467c7cdc2ca0fd4f0f82a0199cfdbc65fd07c49e025fb"


def test_the_same_content_has_one_digest_wherever_it_lies(server, tmp_path, monkeypatch, size):
    expected = digest_of(packed(tmp_path / "a"))
    shutil.copytree(tmp_path / "a", tmp_path / "signed", copy_function=shutil.copyfile)
    monkeypatch.chdir(tmp_path)
    for place in (
        "signed",
        "a/*.tar",
        f"{server.url}/a",
        f"{server.url}/signed/?key=1",
        packed(tmp_path / "b"),
    ):
        assert digest_of(place) == expected


def test_other_samples_names_or_order_give_another_digest(tmp_path, size):
    first, other = packed(tmp_path / "a"), packed(tmp_path / "b", changed=1)
    parts = [first, other, first / "shard-000000.tar", first / "shard-00000{2,1,0}.tar"]
    renamed = shutil.copytree(FIXTURES / "shards-v2", tmp_path / "renamed")
    (renamed / "manifest.json").write_text((renamed / "manifest.json").read_text().replace("even", "cat"))
    assert len({digest_of(path) for path in [*parts, renamed, FIXTURES / "shards-v2"]}) == 6


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_foreign_shards_are_known_by_images_labels_and_captions(tmp_path, size, suffix):
    def written(name, first=0.0, label=b"1", caption=b"cat"):
        x = np.full(4096, first, "f4")
        members = [("a.npy", array_bytes(x)), ("a.cls", label), ("a.txt", caption)]
        return write_tar(tmp_path / name / f"0{suffix}", members).parent

    changed = [written("b", first=1), written("c", label=b"2"), written("d", caption=b"dog")]
    assert len({digest_of(folder) for folder in [written("a"), *changed]}) == 4
    shutil.copyfile(tmp_path / f"a/0{suffix}", tmp_path / f"renamed{suffix}")
    assert digest_of(tmp_path / f"renamed{suffix}") == digest_of(tmp_path / "a")


def test_streamed_foreign_shards_cost_a_bounded_number_of_requests(server, tmp_path, monkeypatch):
    monkeypatch.setattr(digest, "PROBED_SHARDS", 3)
    shutil.copytree(write_shards(tmp_path / "a", [40] + [1] * 9), tmp_path / "b")
    settings = {"classes": 5, "stream": True}
    first, second = (digest_of(f"{server.url}/{n}/{{000..009}}.tar?sig={n}", **settings) for n in "ab")
    assert first == second and server.requests == 2 * (1 + 3)
    shutil.copy(tmp_path / "b/008.tar", tmp_path / "b/009.tar")
    assert digest_of(f"{server.url}/b/{{000..009}}.tar", **settings) != first


def test_built_in_data_and_a_copy_of_it_agree(tmp_path):
    copy = shutil.copytree(BUILT_IN["digits-test"], tmp_path / "copy")
    assert digest_of(copy) == digest_of("digits-test") != digest_of("digits")


def test_a_shard_replaced_by_one_of_its_size_and_date_is_refused(server, tmp_path, monkeypatch, capsys, size):
    folder, other = packed(tmp_path / "a"), packed(tmp_path / "b", changed=1)
    assert digest_of(folder)  # which fills the cache
    overwrite(folder / "shard-000001.tar", (other / "shard-000001.tar").read_bytes())
    refusal = r"shard-000001\.tar does not have the checksum"
    for place in (folder, f"{server.url}/a"):
        with pytest.raises(UsageError, match=refusal):
            digest_of(place)
    assert pack(tmp_path / "a.npy", folder, "--shard-size=2") == 2
    assert "does not have the checksum" in capsys.readouterr().err
    monkeypatch.setattr(digest, "PROBED_SHARDS", 2)
    monkeypatch.setattr("cafm.components.shards.PROBED", 1)
    batches = shards(f"{server.url}/a", stream=True).once(batch=1)
    assert [next(batches)["x"][0, 2048] for _ in range(2)] == [0, 0]
    with pytest.raises(UsageError, match=refusal):
        next(batches)


def test_damage_within_a_shard_is_found_by_downloads_and_by_packing_again(server, tmp_path, size):
    shard = packed(tmp_path / "a") / "shard-000002.tar"
    data = bytearray(shard.read_bytes())
    data[9000] ^= 1
    overwrite(shard, data)
    assert pack(tmp_path / "a.npy", tmp_path / "a", "--shard-size=2") == 2
    for stream in (True, False):
        with pytest.raises(UsageError, match="replaced or is damaged"):
            everything(f"{server.url}/a", stream=stream)


def test_a_replaced_shard_of_version_1_changes_the_digest(tmp_path, size):
    folder = shutil.copytree(FIXTURES / "shards-v1", tmp_path / "copy")
    before = digest_of(folder)
    assert before == digest_of(FIXTURES / "shards-v1")
    overwrite(folder / "shard-000001.tar", (folder / "shard-000000.tar").read_bytes())
    assert digest_of(folder) != before


def test_a_run_survives_a_touched_shard_but_not_a_replaced_one(tmp_path, monkeypatch, size):
    monkeypatch.setattr(indexed, "MEMORY_BYTES", 0)
    shard, other = (packed(tmp_path / name, n) / "shard-000001.tar" for n, name in enumerate("ab"))
    with closing(shards(shard).batches(Cursor(0, 2))) as batches:
        overwrite(shard, shard.read_bytes())
        assert len(next(batches)) == 2
        overwrite(shard, other.read_bytes())
        with pytest.raises(UsageError, match="changed after it was opened"):
            next(batches)


def test_a_run_stops_on_a_shard_whose_samples_have_moved(tmp_path, monkeypatch):
    """Such a shard has the same checksum, since only the samples' own files enter it."""
    monkeypatch.setattr(indexed, "MEMORY_BYTES", 0)
    members = [file for n in range(3) for file in ((f"{n}.png", numbered_png(n)), (f"{n}.cls", b"%d" % n))]
    shard = write_tar(tmp_path / "a.tar", members)
    with closing(shards(shard).batches(Cursor(0, 1))) as batches:
        write_tar(shard, [("notes.md", b"x"), *members, ("more.md", bytes(20_000))])
        with pytest.raises(UsageError, match="changed after it was opened"):
            next(batches)


def test_any_damage_to_the_cache_is_mended(tmp_path, monkeypatch):
    monkeypatch.setenv("CAFM_CACHE", str(tmp_path / "cache"))
    folder = write_shards(tmp_path / "data", [7, 7])
    expected = shards(folder).info, read(shards(folder), 5)
    file, other = (tmp_path / "cache").glob("*/*")
    sound = file.read_bytes()
    flipped = [sound[:n] + bytes([sound[n] ^ 2]) + sound[n + 1 :] for n in range(0, len(sound), 13)]
    for damaged in [b"", sound[:-22], bytes(len(sound)), other.read_bytes(), *flipped]:
        file.write_bytes(damaged)
        assert (shards(folder).info, read(shards(folder), 5)) == expected


def test_a_damaged_manifest_is_named_and_never_taken_for_another_tools(tmp_path):
    folder = shutil.copytree(FIXTURES / "shards-v2", tmp_path / "copy")
    sound = (folder / "manifest.json").read_bytes()
    stored = json.loads(sound)
    damaged = [sound[:cut] for cut in (0, 1, 12, 200, -3)] + [bytes(len(sound)), b"\xff\xfe", b"{}", b"null"]
    changes = [{"shape": "abc"}, {"shape": [3, 0, 8]}, {"class_names": 2}, {"class_names": []}, {"codec": 1}]
    changes += [{"shards": []}, {"shards": [{"name": "../a.tar"}]}, {"shards": [{"name": "a", "count": "2"}]}]
    changes += [{"captions": None}, {"buckets": [3]}, {"version": "2"}, {"conditioner": {}}, {"other": 1}]
    damaged += [json.dumps(stored | change).encode() for change in changes]
    for lost in ("class_names", "codec", "format"):
        damaged.append(json.dumps({key: value for key, value in stored.items() if key != lost}).encode())
    for data in damaged:
        (folder / "manifest.json").write_bytes(data)
        with pytest.raises(UsageError, match=r"manifest\.json is damaged"):
            digest_of(folder)


@pytest.mark.parametrize("text", ['{"tool": "other"}', '{"shard": 0}\n{"shard": 1}\n', "<html></html>"])
def test_another_tools_manifest_is_ignored(tmp_path, text):
    (write_shards(tmp_path, [3]) / "manifest.json").write_text(text)
    assert shards(tmp_path).info.count == 3
