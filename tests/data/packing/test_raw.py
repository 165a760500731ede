"""Arrays of any shape keep their values, and are measured."""

import json

import numpy as np
import pytest
import torch

import cafm
from cafm.data.npy import array_bytes
from cafm.data.statistics import ArrayStatistics
from tests.data.helpers import everything, pack, pack_two_shards, shards, write_files, write_tar
from tests.helpers import FIXTURES

CLIPS = np.random.default_rng(0).integers(-300, 300, (6, 4, 5, 5, 2)).astype("int16")


def in_order(x):
    return sorted(np.asarray(x, float).tolist())


@pytest.mark.parametrize("form", ["npy", "npz", "folder", "tar", "again"])
def test_every_source_gives_the_same_values_and_statistics(tmp_path, form):
    np.save(tmp_path / "npy.npy", np.asfortranarray(CLIPS).astype(">i2"))
    np.savez_compressed(tmp_path / "npz.npz", x=CLIPS)
    files = {f"{n}.npy": array_bytes(clip) for n, clip in enumerate(CLIPS)}
    write_files(tmp_path / "folder", files)
    write_tar(tmp_path / "tar.tar.gz", files.items())
    assert pack(tmp_path / "npy.npy", tmp_path / "again", "--raw") == 0
    assert pack(next(tmp_path.glob(f"{form}*")), tmp_path / "out", "--raw") == 0
    arrays, x = shards(tmp_path / "out").info.arrays, everything(tmp_path / "out")["x"]
    assert x.dtype == torch.float32 and in_order(x) == in_order(CLIPS) and arrays.axis == 3
    assert arrays.mean == pytest.approx(CLIPS.mean((0, 1, 2, 3)))
    assert arrays.std == pytest.approx(CLIPS.std((0, 1, 2, 3)))


def test_bytes_that_look_like_images_keep_their_values(tmp_path):
    x = np.arange(2 * 3 * 4 * 4, dtype="uint8").reshape(2, 3, 4, 4)
    np.save(tmp_path / "x.npy", x)
    assert pack(tmp_path / "x.npy", tmp_path / "out", "--raw", "--channel-axis=none") == 0
    assert in_order(everything(tmp_path / "out")["x"]) == in_order(x)
    assert shards(tmp_path / "out").info.arrays.axis is None
    assert pack(tmp_path / "x.npy", tmp_path / "out", "--raw", "--channel-axis=0") == 2


@pytest.mark.parametrize(
    ("shape", "uneven", "axis"),
    [
        ((2, 50), None, 0),
        ((50, 2), None, 1),
        ((8, 3, 16, 16), None, 1),
        ((16, 16), None, None),
        ((200,), None, None),
        ((100, 40), 1, 1),
        ((8, 20), 1, 1),
    ],
)
def test_the_channels_are_found(shape, uneven, axis):
    x = np.random.default_rng(0).normal(size=(30, *shape))
    if uneven:
        x[..., 0] *= 1000
    assert ArrayStatistics([x[:10], x[10:]]).channel_axis() == axis


def test_unusable_arrays_are_named(tmp_path, capsys):
    folder = write_files(
        tmp_path / "in", {f"{n}.npy": array_bytes(np.full((2, 3), n, float)) for n in range(3)}
    )
    np.save(folder / "nan.npy", np.full((2, 3), np.nan))
    assert pack(folder, tmp_path / "out", "--raw") == 0
    assert "nan.npy: it holds values that are not finite" in (tmp_path / "out/unreadable.txt").read_text()
    assert shards(tmp_path / "out").info.arrays.mean == (1, 1)
    np.save(folder / "long.npy", np.zeros((2, 4)))
    for options, message in {"--raw": "long.npy has", "--seed=0": "add --raw"}.items():
        assert pack(folder, tmp_path / "other", options) == 2 and message in capsys.readouterr().err
    assert pack(folder, tmp_path / "other", "--raw", "--size=4") == 2


def test_an_interrupted_pack_continues(tmp_path):
    np.save(tmp_path / "x.npy", CLIPS)
    pack_two_shards(tmp_path / "x.npy", tmp_path / "out", "--raw", "--shard-size=2")
    for folder in ("out", "whole"):
        assert pack(tmp_path / "x.npy", tmp_path / folder, "--raw", "--shard-size=2") == 0
    assert (tmp_path / "out/manifest.json").read_text() == (tmp_path / "whole/manifest.json").read_text()


def test_version_3_opens():
    source = shards(FIXTURES / "shards-v3", fields=["dose"])
    batch = next(source.once())
    assert source.info.arrays.columns == ("a", "b") and source.info.arrays.mean == (2, 2.5)
    assert sorted(zip(batch["dose"].tolist(), batch["x"].tolist(), strict=True)) == [
        (10, [1.5, 2]),
        (20, [2.5, 3]),
    ]


@pytest.mark.parametrize("change", [{"std": [1]}, {"axis": 4}, {"mean": ["a", "b"]}, {"whole": [7]}])
def test_damaged_statistics_are_refused(tmp_path, change):
    np.save(tmp_path / "x.npy", CLIPS)
    assert pack(tmp_path / "x.npy", tmp_path / "out", "--raw") == 0
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    manifest["arrays"] |= change
    (tmp_path / "out/manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(cafm.UsageError, match="is damaged"):
        everything(tmp_path / "out")


def test_the_targets_of_a_regression_do_not_become_classes(tmp_path, capsys):
    x, y = np.split(np.random.default_rng(0).normal(size=(30, 4)), [3], axis=1)
    np.savez(tmp_path / "a.npz", x=x, y=y)
    assert pack(tmp_path / "a.npz", tmp_path / "out") == 2 and "measurements" in capsys.readouterr().err
    assert pack(tmp_path / "a.npz", tmp_path / "out", "--classes=none", "--fields", "y") == 0
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(30) % 3 + 0.5)
    assert pack(tmp_path / "a.npz", tmp_path / "doses") == 0
    assert shards(tmp_path / "doses").info.class_names == ("0.5", "1.5", "2.5")
