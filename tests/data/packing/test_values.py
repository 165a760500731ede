"""Arrays and deep images give the pictures that they mean."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from cafm.data.images import Unreadable, decode_image, open_image
from tests.data.helpers import encoded, everything, pack, write_files

# A dark, a middling and a bright picture, from 0 to 1.
RAMP = np.linspace(0, 1, 64).reshape(8, 8)
PICTURES = np.stack([RAMP / 10, RAMP / 2, RAMP])
MASKS = np.stack([RAMP > 2, RAMP > 0.7, RAMP > 0.2])


def pixels_in(folder):
    """The first channel of each image, from dark to bright."""
    x = everything(folder)["x"][:, 0].numpy()
    return x[x.mean((1, 2)).argsort()]


def assert_shows(folder, pictures):
    assert (
        np.abs(pixels_in(folder) - 255.0 * pictures).max() <= 0.63
    )  # half a level, and half of one in 10 bits


def levels(pictures, white, dtype="u2"):
    return np.rint(pictures * white).astype(dtype)


@pytest.fixture
def pack_array(tmp_path):
    def run(x, *options):
        np.save(tmp_path / "x.npy", x)
        return pack(tmp_path / "x.npy", tmp_path / "out", *options)

    return run


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (PICTURES * (1 + 1e-7) - 1e-8, PICTURES),
        ((PICTURES * 2 - 1) * (1 + 1e-6), PICTURES),
        (PICTURES * 255.001, PICTURES),
        (PICTURES.astype("f2"), PICTURES),
        (PICTURES * 4095, PICTURES),
        (levels(PICTURES, 255, "i8"), PICTURES),
        (levels(PICTURES, 255), PICTURES),
        *((levels(PICTURES, 2**bits - 1), PICTURES) for bits in (10, 12, 14, 16)),
        (levels(PICTURES, 16, "f8"), levels(PICTURES, 16) / 16),
        *((MASKS.astype(dtype), MASKS) for dtype in ("?", "u1", "i8", "f4")),
        (levels(PICTURES, 20, "u1"), levels(PICTURES, 20) / 255),
    ],
)
def test_arrays_of_every_usual_range(pack_array, tmp_path, x, expected):
    assert pack_array(x) == 0
    assert_shows(tmp_path / "out", expected)


def test_the_overshoot_of_bicubic_resizing_is_clipped(pack_array, tmp_path):
    x = torch.nn.functional.interpolate(torch.tensor(MASKS[:, None]).float(), size=24, mode="bicubic")[:, 0]
    assert x.min() < -0.1 and x.max() > 1.1 and pack_array(x.numpy()) == 0
    assert_shows(tmp_path / "out", x.clamp(0, 1).numpy())


@pytest.mark.parametrize(
    ("black", "white"), [(0, 1 / 255), (0, 3.5), (-2.1, 2.6), (-0.2, 0.2), (-1024, 3071), (0, 1e6)]
)
def test_an_unusual_range_must_be_stated(pack_array, tmp_path, capsys, black, white):
    x = black + PICTURES * (white - black)
    assert pack_array(x) == 2 and "--range BLACK WHITE" in capsys.readouterr().err
    assert pack_array(x, "--range", black, white) == 0
    assert_shows(tmp_path / "out", PICTURES)


def test_one_infinite_value_costs_one_image(pack_array, tmp_path):
    assert pack_array(np.concatenate([PICTURES, np.full((1, 8, 8), np.inf)])) == 0
    assert_shows(tmp_path / "out", PICTURES)
    assert (tmp_path / "out/unreadable.txt").read_text().startswith("row 3: it holds values that are not")


@pytest.mark.parametrize(
    "shape", [(5, 2, 32), (5, 12, 100), (5, 17, 3), (5, 3, 1, 50), (5, 4, 8, 8), (5, 8, 8, 4)]
)
def test_what_may_be_no_image_is_refused(pack_array, capsys, shape):
    assert pack_array(np.random.default_rng(0).uniform(-1, 1, shape)) == 2
    assert "--raw" in capsys.readouterr().err


@pytest.mark.parametrize("shape", [(1, 2, 32), (1, 3, 12, 9)])
def test_oblong_images_are_packed_whole_and_again(pack_array, tmp_path, shape):
    x = np.random.default_rng(0).integers(0, 256, shape, dtype="u1")
    assert pack_array(x) == 0 and pack(tmp_path / "out", tmp_path / "again") == 0
    assert np.array_equal(everything(tmp_path / "again")["x"].reshape(shape), x)


def png_16(values):
    """Pillow cannot write colours of 16 bits."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    body = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(body)


def tiff_16(values, deflate=False):
    height, width, _ = values.shape
    data = values.astype("<u2").tobytes()
    data = zlib.compress(data) if deflate else data
    tags = {
        256: width,
        257: height,
        258: 16,
        259: 8 if deflate else 1,
        262: 2,
        273: 110,
        277: 3,
        279: len(data),
    }
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + data


def ppm_16(values):
    return b"P6 %d %d 65535\n" % values.shape[1::-1] + values.astype(">u2").tobytes()


def rgb(x):
    return np.dstack([x] * 3)


@pytest.mark.parametrize("write", [png_16, tiff_16, lambda x: tiff_16(x, deflate=True), ppm_16])
def test_all_16_bits_of_a_colour_are_read(write):
    values = np.random.default_rng(0).integers(0, 65536, (3, 5, 3))
    assert np.array_equal(open_image(write(values)), values)


@pytest.mark.parametrize(
    ("extension", "write", "expected"),
    [
        ("png", lambda x: encoded(Image.fromarray(levels(x, 4095))), PICTURES),
        ("png", lambda x: encoded(Image.fromarray(levels(x, 255))), PICTURES),
        ("png", lambda x: png_16(rgb(levels(x, 4095))), PICTURES),
        ("png", lambda x: png_16(np.dstack([levels(x, 1023), np.full(x.shape, 65535)])), PICTURES),
        ("png", lambda x: png_16(np.dstack([rgb(levels(x, 4095)), np.full(x.shape, 4095)])), PICTURES),
        ("tif", lambda x: tiff_16(rgb(levels(x, 16383))), PICTURES),
        ("tif", lambda x: encoded(Image.fromarray(x.astype("f4") * 1.000001), "TIFF"), PICTURES),
        ("tif", lambda x: encoded(Image.fromarray(x.astype("f4") * 255), "TIFF"), PICTURES),
        ("png", lambda x: encoded(Image.fromarray(x.astype("u1"))), MASKS),
    ],
)
def test_image_files_share_one_range(tmp_path, extension, write, expected):
    source = write_files(tmp_path / "in", {f"{n}.{extension}": write(x) for n, x in enumerate(expected)})
    assert pack(source, tmp_path / "out", "--size=8") == 0
    assert_shows(tmp_path / "out", expected)


def test_a_file_that_does_not_fit_the_others_is_listed_unless_the_range_is_stated(tmp_path):
    depths = {"full.png": levels(RAMP, 65535), "dim.png": levels(RAMP, 4095)}
    files = {name: encoded(Image.fromarray(x)) for name, x in depths.items()}
    files["odd.tif"] = encoded(Image.fromarray(RAMP.astype("f4") * 5), "TIFF")
    source = write_files(tmp_path / "in", files)
    assert pack(source, tmp_path / "out", "--size=8") == 0
    dim, odd = (tmp_path / "out/unreadable.txt").read_text().splitlines()
    assert dim.startswith("dim.png: it would be black") and "run from 0 to 5, which does not tell" in odd
    assert pack(source, tmp_path / "all", "--size=8", "--range", 0, 65535) == 0
    assert pixels_in(tmp_path / "all").max((1, 2)).tolist() == [0, 16, 255]


def test_one_file_alone_is_never_decoded_as_black():
    with pytest.raises(Unreadable, match="would be black"):
        decode_image(png_16(rgb(levels(RAMP, 4095))))
