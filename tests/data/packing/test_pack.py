import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import webdataset

from cafm import UsageError
from tests.data.helpers import (
    everything,
    numbered_png,
    numbers_in,
    pack,
    pack_two_shards,
    shards,
    write_files,
)


@pytest.fixture
def source(tmp_path):
    return write_files(tmp_path / "in", {f"{'ab'[n // 40]}/{n}.png": numbered_png(n) for n in range(80)})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_stock_library_reads_shards_that_mix_the_classes(source, tmp_path):
    assert pack(source, tmp_path / "out", "--size=4", "--shard-size=20") == 0
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert (manifest["count"], manifest["class_counts"], manifest["shape"]) == (80, [40, 40], [3, 4, 4])
    for shard in manifest["shards"]:
        stock = webdataset.WebDataset(str(tmp_path / "out" / shard["name"]), shardshuffle=False)
        samples = list(stock.decode("rgb8").to_tuple("png", "cls"))
        assert len(samples) == shard["count"] == 20 and {label for _, label in samples} == {0, 1}
        assert all(image[0, 0, 0] // 40 == label for image, label in samples)


def test_an_interrupted_pack_continues_to_the_same_bytes(source, tmp_path, capsys):
    options = ("--size=4", "--shard-size=20")
    assert pack(source, tmp_path / "whole", *options, "--workers=2") == 0
    pack_two_shards(source, tmp_path / "out", *options)
    with pytest.raises(UsageError, match="partly packed"):
        everything(tmp_path / "out")
    assert pack(source, tmp_path / "out", "--size=6") == 2
    first = (tmp_path / "out/shard-000000.tar").stat()
    assert pack(source, tmp_path / "out", *options) == 0
    assert (tmp_path / "out/shard-000000.tar").stat().st_mtime_ns == first.st_mtime_ns
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert pack(source, tmp_path / "out", *options) == 0 and "already packed" in capsys.readouterr().err
    (source / "a/0.png").unlink()
    assert pack(source, tmp_path / "out", *options) == 2
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_failures_leave_nothing_and_overwrite_nothing(source, tmp_path, capsys):
    broken = write_files(tmp_path / "broken", {"a.jpg": b"no"})
    for arguments, message in [
        ((source, tmp_path / "out"), "--size"),
        ((tmp_path / "nowhere", tmp_path / "out", "--size=4"), "nowhere"),
        ((broken, tmp_path / "out", "--size=4"), "None of the 1 images"),
        ((source, broken, "--size=4"), "not an empty folder"),
    ]:
        assert pack(*arguments) == 2 and message in capsys.readouterr().err
        assert not (tmp_path / "out").exists()
    assert contents(broken) == {"a.jpg": b"no"}


def test_shards_are_packed_again_with_their_classes(source, tmp_path):
    assert (
        pack(source, source / "out", "--size=8") == pack(source / "out", tmp_path / "small", "--size=2") == 0
    )
    batch = everything(tmp_path / "small")
    assert shards(tmp_path / "small").info.class_names == ("a", "b") and batch["x"].shape == (80, 3, 2, 2)
    assert [n // 40 for n in numbers_in(batch)] == batch["label"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)])
def test_a_signalled_pack_ends_with_its_workers_and_continues(tmp_path, send, number):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).integers(0, 256, (3000, 48, 48, 3), dtype=np.uint8))
    arguments = (tmp_path / "x.npy", tmp_path / "out", "--shard-size=100")
    command = [sys.executable, "-m", "cafm", "pack", *arguments, "--workers=2"]
    with subprocess.Popen(command, start_new_session=True, stdout=subprocess.PIPE) as process:
        try:
            while process.poll() is None and not (tmp_path / "out/shard-000001.tar").exists():
                time.sleep(0.005)
            send(process.pid, number)
            process.communicate(timeout=30)  # returns once no worker holds the pipe
        finally:
            process.kill()
    assert pack(*arguments) == 0 and shards(tmp_path / "out").info.count == 3000
