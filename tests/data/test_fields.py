"""Further members stay aligned with their image through packing, crops, buckets and flips."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import cafm
from cafm.core.contracts.data import Cursor
from cafm.data.npy import array_bytes
from cafm.training.data import Data
from tests.data.helpers import encoded, everything, pack, shards, write_files, write_tar
from tests.helpers import CPU

FIELDS = ["mask", "small:image", "depth", "embedding", "score"]
SIZES = [(128, 128), (96, 192), (192, 96), (100, 140)]


def members(n):
    """A bright block off the centre, which the image, its mask, a quarter-size copy and a depth map all show."""
    height, width = SIZES[n % 4]
    block = np.zeros((height, width), "uint8")
    block[height // 4 : height // 2, width // 2 - 32 : width // 2 + 8] = 1
    mask = Image.fromarray(block * 7).convert("P")
    mask.putpalette([0, 0, 0, *[9, 90, 200] * 7])
    return {
        "png": encoded(Image.fromarray(block * 255).convert("RGB")),
        "mask.png": encoded(mask),
        "small.png": encoded(Image.fromarray(block * 255).reduce(4)),
        "depth.npy": array_bytes(block[..., None] * 2.5),
        "embedding.npy": array_bytes(np.array([n, 2, 3])),
        "json": json.dumps({"Score": n / 2}).encode(),
    }


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("fields")
    files = {f"{n}.{suffix}": data for n in range(8) for suffix, data in members(n).items()}
    write_files(root / "folder", files)
    write_tar(root / "a.tar", files.items())
    write_tar(root / "a.tar.gz", files.items())
    return root


class Passing:
    """A conditioner that hands on all that it gets."""

    classes = 0

    def __init__(self, fields):
        self.fields = fields

    def __call__(self, fields, drop):
        return fields


def assert_aligned(bright, batch):
    assert bright.any() and set(batch["mask"].unique().tolist()) == {0, 7}
    small = torch.nn.functional.avg_pool2d(bright.float(), 4)
    assert ((batch["mask"] > 0) ^ bright).sum() <= 0.12 * bright.sum()
    assert ((batch["depth"] > 1.25) ^ bright).sum() <= 0.02 * bright.sum()
    assert (batch["small"] / 255 - small).abs().sum() <= 0.25 * small.sum()
    assert batch["embedding"][:, 0].equal((2 * batch["score"]).long())


@pytest.mark.parametrize("buckets", [False, True])
@pytest.mark.parametrize("way", ["folder", "a.tar.gz", "unpacked"])
def test_fields_follow_their_image(sources, tmp_path, way, buckets):
    source = shards(sources / "a.tar", size=64, buckets=buckets, fields=FIELDS)
    if way != "unpacked":
        assert pack(sources / way, tmp_path, "--size=64", *["--buckets"] * buckets, "--fields", *FIELDS) == 0
        assert not (tmp_path / "skipped.txt").exists()
        source = shards(tmp_path, fields=FIELDS)
    assert source.info.count == 8 and source.info.fields["small"]["shape"] == [1, 16, 16]
    data, shapes, flips = Data(source, cafm.make("Pixels", flip=True), Passing, 4), set(), set()
    batches = source.batches(Cursor(0, 4))
    torch.manual_seed(0)
    for _ in range(8):
        x, condition = data.prepare(next(batches), CPU)
        assert_aligned(x[:, :1] > 0, condition)
        shapes.add(x.shape)
        flips |= set(condition["mirrored"].tolist())
    batches.close()
    assert flips == {False, True} and (len(shapes) > 2) == buckets


def test_streams_pass_fields_too(sources):
    batch = everything(sources / "a.tar.gz", size=64, fields=FIELDS)
    assert_aligned(batch["x"][:, :1] > 127, batch)


def test_fields_are_mirrored_with_stored_latents(sources, tmp_path, tiny_vae):
    assert pack(sources / "folder", tmp_path, "--size=32", "--vae", tiny_vae, "--fields", "mask") == 0
    source, codec = shards(tmp_path, fields=["mask"]), cafm.make("VAE", model=str(tiny_vae))
    batch = next(source.once())
    batch["x"][:, :, 1] = 0  # no deviation, so that a latent is its view's mean
    torch.manual_seed(0)
    x, condition = Data(source, codec, Passing, 8).prepare(batch, CPU)
    assert 0 < condition["mirrored"].sum() < 8
    for n, mirrored in enumerate(condition["mirrored"].tolist()):
        assert torch.allclose(x[n], (batch["x"][n, int(mirrored), 0] - codec.shift) * codec.scale)
        assert condition["mask"][n].equal(batch["mask"][n].flip(-1) if mirrored else batch["mask"][n])


def test_fields_come_from_a_table_or_another_folder(tmp_path):
    sample = members(0)
    table = 'file_name,mask,box\nimages/a.png,masks/a.png,"[1, 2]"\n'
    write_files(tmp_path, {"images/a.png": sample["png"], "masks/a.png": sample["mask.png"], "a.csv": table})
    assert pack(tmp_path / "images", tmp_path / "1", "--size=8", "--fields", f"mask={tmp_path}/masks") == 0
    assert pack(tmp_path / "a.csv", tmp_path / "2", "--size=8", "--fields", "mask", "box") == 0
    first, second = (
        everything(tmp_path / "1", fields=["mask"]),
        everything(tmp_path / "2", fields=["mask", "box"]),
    )
    assert first["mask"].equal(second["mask"]) and first["mask"].max() == 7
    assert second["box"].tolist() == [[1, 2]]


def test_a_sample_whose_field_is_missing_or_misfits_is_listed(tmp_path):
    files = {f"{n}.{suffix}": members(0)[suffix] for n in range(4) for suffix in ("png", "mask.png")}
    files["1.mask.png"] = members(1)["mask.png"]
    del files["2.mask.png"]
    assert pack(write_files(tmp_path / "in", files), tmp_path / "out", "--size=8", "--fields", "mask") == 0
    assert (tmp_path / "out/unreadable.txt").read_text().splitlines() == [
        "1.png: its field mask is unusable: it has 192×96 pixels, and its image 128×128",
        "2.png: its field mask is missing",
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (["masks"], "has: png, mask.png, small.png"),
        (["label"], "cannot be called"),
        (["mask:map"], "names no field"),
        (["png"], "missing"),
        (["embedding:image"], "embedding:array"),
    ],
)
def test_a_wrong_name_gets_a_message(sources, fields, message):
    with pytest.raises(cafm.UsageError, match=message):
        everything(sources / "a.tar", size=64, fields=fields)


def test_a_small_square_array_must_be_declared(tmp_path):
    tar = write_tar(
        tmp_path / "a.tar", [("0.png", members(0)["png"]), ("0.camera.npy", array_bytes(np.eye(3)))]
    )
    with pytest.raises(cafm.UsageError, match="camera:array"):
        everything(tar, fields=["camera"])
    assert everything(tar, size=8, fields=["camera:array"])["camera"][0].equal(torch.eye(3))


def test_fields_are_never_dropped_or_left_unmirrored_in_silence(sources):
    class Flipping(type(cafm.make("Pixels"))):
        def encode(self, compressed):
            return compressed

    source = shards(sources / "a.tar", size=64, fields=["mask"])
    with pytest.raises(cafm.UsageError, match="would ignore them"):
        Data(source, cafm.make("Pixels"), type(cafm.make("Labels")), 4)
    with pytest.raises(cafm.UsageError, match="without their fields"):
        Data(source, Flipping(flip=True), Passing, 4)
