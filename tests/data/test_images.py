import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cafm.data import images
from cafm.data.images import Unreadable, center_crop, decode_image, to_array
from tests.data.helpers import encoded


def palette(**options):
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return encoded(image, **options)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(Image.new("L", (4, 4), 77)), (77, 77, 77)),
        (encoded(Image.new("1", (4, 4), 1)), (255, 255, 255)),
        (encoded(Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (palette(), (10, 20, 30)),
        (palette(transparency=1), (255, 255, 255)),
        (encoded(Image.new("RGBA", (4, 4), (0, 0, 0, 51))), (204, 204, 204)),
        (encoded(Image.new("LA", (4, 4), (0, 0))), (255, 255, 255)),
        (encoded(Image.fromarray(np.full((4, 4), 257 * 100, np.uint16))), (100, 100, 100)),
        (encoded(Image.new("F", (4, 4), 0.2), "TIFF"), (51, 51, 51)),
        (encoded(Image.new("RGB", (4, 4), (1, 2, 3)), "WEBP", lossless=True), (1, 2, 3)),
    ],
    ids=["grey", "1-bit", "cmyk", "palette", "clear", "alpha", "grey-alpha", "16-bit", "float", "webp"],
)
def test_every_mode_keeps_its_colour(data, colour):
    assert tuple(to_array(decode_image(data), 3)[:, 0, 0]) == colour


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise
    stored = np.arange(6, dtype=np.uint8).reshape(2, 3)
    assert np.array_equal(decode_image(encoded(Image.fromarray(stored), exif=exif)), np.rot90(stored, -1))


def test_damaged_and_oversized_images_are_unreadable(monkeypatch):
    data = encoded(Image.effect_noise((64, 64), 50), "JPEG")
    for damaged in (b"", b"%!PS-Adobe-3.0 EPSF-3.0", data[: len(data) // 2]):
        with pytest.raises(Unreadable):
            decode_image(damaged)
    monkeypatch.setattr(images, "MAX_PIXELS", 4000)
    with pytest.raises(Unreadable, match="limit of 4,000 pixels"):
        decode_image(data)


def test_the_crop_takes_adms_steps():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (75, 131, 3), dtype=np.uint8))
    halved = image.resize((65, 37), Image.Resampling.BOX).resize((32, 18), Image.Resampling.BOX)
    expected = np.asarray(halved.resize((28, 16), Image.Resampling.BICUBIC))[:, 6:22]
    assert np.array_equal(center_crop(image, 16), expected)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(1, 90), st.integers(1, 90), st.integers(1, 20))
def test_the_crop_is_square_and_inside_the_image(width, height, size):
    cropped = np.asarray(center_crop(Image.new("L", (width, height), 200), size))
    assert cropped.shape == (size, size) and (cropped == 200).all()
