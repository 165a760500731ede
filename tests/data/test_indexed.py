import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image

import cafm
from cafm import UsageError
from cafm.core.contracts.data import Cursor, DataInfo
from cafm.data import indexed, local_index
from tests.data.helpers import (
    encoded,
    everything,
    flat,
    numbered_png,
    pack,
    read,
    shards,
    write_shards,
    write_tar,
)


@pytest.fixture
def folder(tmp_path):
    return write_shards(tmp_path / "data", [7, 20, 3])


def test_every_sample_once_per_epoch(folder):
    source = shards(folder)
    assert source.info == DataInfo((3, 8, 8), classes=5, count=30, digest=source.info.digest)
    numbers = flat(read(source, 15)[0])
    assert sorted(numbers[:30]) == sorted(numbers[30:]) == list(range(30))
    assert everything(folder)["label"].tolist() == [n % 5 for n in range(30)]


def test_the_order_is_the_same_for_any_ranks_workers_memory_and_start(tmp_path, monkeypatch):
    folder = write_shards(tmp_path, [7, 20, 3], corrupt={11})
    expected, _ = read(shards(folder, max_corrupt=0.1), 12)
    assert 11 not in flat(expected)
    monkeypatch.setattr(indexed, "MEMORY_BYTES", 0)
    before = torch.get_rng_state()
    assert read(shards(folder, max_corrupt=0.1, workers=2), 12)[0] == expected
    assert torch.equal(before, torch.get_rng_state())
    halves = [read(shards(folder, max_corrupt=0.1), 7, step=5, rank=r, ranks=2)[0] for r in (0, 1)]
    assert [a + b for a, b in zip(*halves, strict=True)] == expected[5:]


def test_corrupt_samples_are_counted_and_too_many_stop_the_run(tmp_path):
    source = shards(write_shards(tmp_path / "one", [100], corrupt={4}))
    batches = source.batches(Cursor(0, 50))
    assert [len(next(batches)) for _ in range(4)] == [50] * 4
    assert len(batches.corruption.names) == 1 and len(everything(tmp_path / "one")) == 99
    with pytest.raises(UsageError, match=r"More than 1% .* in .*000\.tar"):
        read(shards(write_shards(tmp_path / "two", [100], corrupt={4, 9})), 25)


def test_a_workers_error_stays_a_short_message(folder, monkeypatch):
    monkeypatch.setattr(indexed, "MEMORY_BYTES", 0)
    source = shards(folder, workers=1)
    assert source.info.count == 30
    (folder / "001.tar").unlink()
    with pytest.raises(UsageError, match=r"^The shard .*001\.tar can no longer be read"):
        read(source, 8)


def test_the_index_is_cached_outside_the_folder_and_follows_changes(folder, monkeypatch):
    assert shards(folder).info.count == 30 and len(list(folder.iterdir())) == 3
    with monkeypatch.context() as patch:
        patch.delattr(local_index, "open_shard")  # which any scan needs
        assert shards(folder).info.count == 30
    write_shards(folder, [12, 20, 3])  # of another size, since a file system's clock may not have moved
    assert shards(folder).info.count == 35
    monkeypatch.setenv("CAFM_CACHE", str(folder / "000.tar" / "unwritable"))
    assert shards(folder).info.count == 35


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_processes_build_the_same_index_and_report_damage(folder, large, monkeypatch):
    expected = shards(folder).info, read(shards(folder), 9)
    monkeypatch.setenv("CAFM_CACHE", str(folder / "000.tar" / "unwritable"))
    scan, parent = local_index.scan, os.getpid()
    monkeypatch.setattr(local_index, "scan", lambda *given: scan(*given) if os.getpid() != parent else None)
    source = shards(folder, workers=2)
    assert (source.info, read(source, 9)) == expected
    (folder / "001.tar").write_bytes((folder / "001.tar").read_bytes()[:3000])
    with pytest.raises(UsageError, match=r"001\.tar is cut"):
        everything(folder, workers=2)


def test_a_large_pack_is_opened_by_its_stored_index(folder, large, monkeypatch, tmp_path_factory):
    out = tmp_path_factory.mktemp("pack")
    assert pack(folder, out, "--size=8", "--shard-size=8") == 0
    with monkeypatch.context() as patch:
        patch.delattr(local_index, "scan")
        found = shards(out).info, read(shards(out), 9)
    (out / "index.zip").unlink()
    monkeypatch.setenv("CAFM_CACHE", str(tmp_path_factory.mktemp("cache")))
    assert (shards(out).info, read(shards(out), 9)) == found


def test_shards_from_the_stock_writer(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as writer:
        for n, (field, format) in enumerate(
            {"jpg": "JPEG", "jpeg": "JPEG", "png": "PNG", "webp": "WEBP"}.items()
        ):
            image = Image.new("RGB" if n else "L", (10 + n, 12))
            writer.write(
                {"__key__": f"k{n}", field: encoded(image, format), "json": {"label": n, "caption": "é"}}
            )
    batch = everything(tmp_path, size=8, captions=True)
    assert batch["x"].shape == (4, 3, 8, 8) and batch["label"].tolist() == [0, 1, 2, 3]
    assert list(batch["text"]) == ["é"] * 4
    with pytest.raises(UsageError, match=r"Shards\.size"):
        everything(tmp_path)


def test_labels_that_are_names_are_not_ignored_silently(tmp_path):
    write_tar(
        tmp_path / "a.tar", [("a.png", numbered_png(1)), ("a.json", json.dumps({"label": "cat"}).encode())]
    )
    with pytest.raises(UsageError, match="not class numbers"):
        everything(tmp_path)
    assert "label" not in everything(tmp_path, classes=0)


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    np.save(tmp_path / "objects.npy", np.array([Trap()]))
    members = [("a.png", numbered_png(1)), ("a.pyd", pickle.dumps(Trap())), ("a.pth", pickle.dumps(Trap()))]
    write_tar(tmp_path / "a.tar", [*members, ("b.npy", (tmp_path / "objects.npy").read_bytes())])
    assert len(everything(tmp_path, max_corrupt=0.5)) == 1 and not (tmp_path / "sprung").exists()


def test_a_dry_run_needs_no_data():
    source = cafm.make("Shards", path=None, size=256, classes=1000)
    assert source.info == DataInfo((3, 256, 256), 1000)
    with pytest.raises(UsageError, match="Set DATA"):
        source.batches(Cursor(0, 4))


TRAINER = """
import signal, sys, cafm, cafm.data.indexed
from cafm.core.contracts.data import Cursor
cafm.data.indexed.MEMORY_BYTES = 0
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: None)
batches = cafm.make("Shards", path=sys.argv[1], workers=2).batches(Cursor(0, 4))
for line in sys.stdin:
    print(sum(len(next(batches)) for _ in range(20)), flush=True)
"""


@pytest.mark.slow
def test_workers_survive_stop_signals_but_not_their_parent(folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", TRAINER, folder], start_new_session=True, **pipes
    ) as trainer:
        for number in (0, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            os.killpg(trainer.pid, number)
            os.write(trainer.stdin.fileno(), b"\n")
            assert trainer.stdout.readline() == b"80\n"
        trainer.kill()
        assert trainer.communicate(timeout=30)[0] == b""  # returns once no worker holds the pipe
