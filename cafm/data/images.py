"""Decodes image files as people save them into 8-bit arrays of one size."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from cafm.data.bit_depth import high_depth_values
from cafm.data.ranges import BYTES, Scaling, quantize
from cafm.utils.errors import Unreadable

Box = tuple[float, float, float, float]  # left, top, right and bottom, as shares of an image's sides

WHOLE: Box = (0, 0, 1, 1)
MAX_PIXELS = 100_000_000
FULL_SCALE = Scaling()  # for a single file, which is assumed to use all of its bits
# Listed, because Pillow would otherwise hand PostScript in a file called .jpg to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm"}
)


def decode_image(data: bytes, scaling: Scaling = FULL_SCALE) -> Image.Image:
    """Decode an upright 8-bit image in mode L or RGB, with any transparency laid over white."""
    image = open_image(data)
    if isinstance(image, Image.Image):
        return Image.fromarray(scaling.apply(np.asarray(image))) if BYTES in scaling.ranges else image
    pixels = scaling.apply(without_alpha(image))
    if image.shape[2:] == (4,):
        alpha, (_, white) = image[..., 3], scaling.range_of(image)
        opaque = white if alpha.max() <= white else 65535  # the alpha may have more bits than the colours
        pixels = np.dstack([pixels, quantize(alpha, (0, opaque))])
    return _opaque(Image.fromarray(pixels))


def open_image(data: bytes) -> Image.Image | np.ndarray:
    """Decode as `decode_image` does, but return the values of a file with more than 8 bits, channels last."""
    with _opened(data) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if (values := high_depth_values(image, data)) is not None:
            return values
        ImageOps.exif_transpose(image, in_place=True)
        return _opaque(image)


def stored_values(data: bytes, palette: bool, few_colours: int) -> tuple[np.ndarray, bool]:
    """Decode a file's own values, upright and as (C, H, W), and tell whether they vary smoothly.

    They do in a JPEG, and in any image with more than `few_colours` that is not 8-bit grey. With `palette`,
    such an image gives its indices.
    """
    with _opened(data) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        smooth = image.format in ("JPEG", "MPO")
        if (values := high_depth_values(image, data)) is not None:
            smooth = values.dtype.kind == "f"
        else:
            ImageOps.exif_transpose(image, in_place=True)
            kept = image.mode in ("L", "LA", "RGB", "RGBA") or (palette and image.mode == "P")
            plain = image if kept else image.convert("L" if image.mode == "1" else "RGB")
            smooth = smooth or (plain.mode not in ("L", "P") and not plain.getcolors(few_colours))
            values = np.asarray(plain)
    return np.atleast_3d(values).transpose(2, 0, 1), smooth


def upright_size(data: bytes) -> tuple[int, int]:
    """Read from the header alone the height and width that `decode_image` would give."""
    with _opened(data) as image:
        # PNG's own `getexif` would decode the pixels, and TIFF's size is upright already.
        turned = image.format != "TIFF" and Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) > 4
        return image.size if turned else image.size[::-1]


def has_more_frames(data: bytes) -> bool:
    """Whether this is an animation or has several pages. A phone's JPEG with a depth map does not count."""
    with suppress(Unreadable), _opened(data) as image:  # it may be an array, or damaged after the first frame
        return image.format != "MPO" and getattr(image, "is_animated", False)
    return False


def without_alpha(values: np.ndarray) -> np.ndarray:
    """Drop any alpha channel from the values that `open_image` returns."""
    return values[..., :3] if values.ndim == 3 else values


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """Open an image file, and turn any error within the block into `Unreadable`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about odd metadata, which is not used
            yield Image.open(BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError:
        raise Unreadable(f"it has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise Unreadable(f"it is not in a supported format ({', '.join(FORMATS)})") from None
    except Exception as error:  # Pillow's decoders raise almost anything on damaged files
        raise Unreadable(str(error) or type(error).__name__) from error


def _opaque(image: Image.Image) -> Image.Image:
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def center_crop(image: Image.Image, size: int) -> Image.Image:
    """Scale and crop as ADM does (Dhariwal and Nichol, 2021), and as public ImageNet models were trained."""
    if image.size == (size, size):
        return image
    *halvings, (width, height) = _scaling_steps(image.size, size)
    for halved in halvings:
        image = image.resize(halved, Image.Resampling.BOX)
    left, top = (width - size) // 2, (height - size) // 2
    return image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + size, top + size))


def _scaling_steps(sides: tuple[int, int], size: int) -> list[tuple[int, int]]:
    """List the widths and heights through which ADM brings the shorter side to `size`."""
    steps = []
    while min(sides) >= 2 * size:
        steps.append(sides := (sides[0] // 2, sides[1] // 2))
    scale = size / min(sides)
    width, height = round(sides[0] * scale), round(sides[1] * scale)
    if width * height > MAX_PIXELS:
        raise Unreadable(f"it is so narrow that scaling it would exceed {MAX_PIXELS:,} pixels")
    return [*steps, (width, height)]


def kept_box(image: Image.Image, height: int, width: int, bucketed: bool) -> Box:
    """Return the part of an image that `fit` keeps."""
    if image.size == (width, height):
        return WHOLE
    if not bucketed:
        across, down = _scaling_steps(image.size, height)[-1]
        left, top = (across - height) // 2, (down - height) // 2
        return left / across, top / down, (left + height) / across, (top + height) / down
    ratio = width * image.height / (height * image.width)
    x_margin, y_margin = (1 - min(1, ratio)) / 2, (1 - min(1, 1 / ratio)) / 2
    return x_margin, y_margin, 1 - x_margin, 1 - y_margin


def fit(image: Image.Image, height: int, width: int, bucketed: bool) -> Image.Image:
    """Bring an image to this size: by ADM's crop, or for a bucket by scaling the largest central part."""
    if image.size == (width, height):
        return image
    if not bucketed:
        return center_crop(image, height)
    return ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)


def to_array(image: Image.Image, channels: int) -> np.ndarray:
    """Convert an image to uint8 (channels, height, width), for 1 or 3 channels."""
    mode = "L" if channels == 1 else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    planes = b"".join([image.tobytes("raw", band) for band in mode])  # faster than transposing in NumPy
    return np.frombuffer(planes, np.uint8).reshape(channels, image.height, image.width)


def is_picture(array: np.ndarray) -> bool:
    """Whether `from_array` understands this array."""
    has_channels = array.ndim == 3 and (array.shape[0] in (1, 3) or array.shape[2] in (1, 3, 4))
    return array.dtype == np.uint8 and array.size > 0 and (array.ndim == 2 or has_channels)


def from_array(array: np.ndarray) -> Image.Image:
    """Make an image of uint8 (height, width), with any channels first or last."""
    if array.ndim == 3 and array.shape[0] in (1, 3):
        array = array.transpose(1, 2, 0)
    return _opaque(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))
