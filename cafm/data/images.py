"""Image files as people save them, turned into 8-bit arrays of one size."""

import warnings
from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from cafm.data.deep import deep_values
from cafm.data.ranges import BYTES, FULL, Scaling, to_bytes

MAX_PIXELS = 100_000_000
FULL_SCALE = Scaling()  # one file alone cannot tell that it uses only some of its bits
# Named, because Pillow would otherwise hand PostScript in a file called .jpg to Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm"}
)


class Unreadable(Exception):
    """One sample cannot be decoded. Whoever catches this counts it."""


def decode_image(data: bytes, scaling: Scaling = FULL_SCALE) -> Image.Image:
    """An upright 8-bit image in mode L or RGB, with any transparency laid over white."""
    image = open_image(data)
    if isinstance(image, np.ndarray):
        return _from_deep(image, scaling)
    return Image.fromarray(scaled(np.asarray(image), scaling)) if BYTES in scaling.ranges else image


def open_image(data: bytes) -> Image.Image | np.ndarray:
    """As `decode_image`, but a file with more than 8 bits gives its values, with any channels last."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about odd metadata, which is not used
            image = _open(data)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if (values := deep_values(image, lambda: _open(data))) is not None:
                return values
            ImageOps.exif_transpose(image, in_place=True)
            return _opaque(image)
    except Image.DecompressionBombError:
        raise Unreadable(f"it has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise Unreadable(f"it is not in a supported format ({', '.join(FORMATS)})") from None
    except Exception as error:  # Pillow's decoders raise almost anything on damaged files
        raise Unreadable(str(error) or type(error).__name__) from error


def upright_size(data: bytes) -> tuple[int, int]:
    """The height and width that `decode_image` would give, from the header alone."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = _open(data)
            # PNG's own `getexif` would decode the pixels, and TIFF's size is upright already.
            turned = (
                image.format != "TIFF" and Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) > 4
            )
    except Exception as error:
        raise Unreadable(str(error)) from error
    return image.size if turned else image.size[::-1]


def has_more_frames(data: bytes) -> bool:
    """Whether this is an animation or has several pages. A phone's JPEG with a depth map does not count."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = _open(data)
            return image.format != "MPO" and getattr(image, "is_animated", False)
    except Exception:  # an array, or a file that is damaged beyond its first frame
        return False


def scaled(values: np.ndarray, scaling: Scaling) -> np.ndarray:
    """The values as uint8."""
    if reason := scaling.misfit(values):
        raise Unreadable(reason)
    bounds = scaling.range_of(values)
    return values if values.dtype == np.uint8 and bounds == FULL[BYTES] else to_bytes(values, bounds)


def colour_of(values: np.ndarray) -> np.ndarray:
    """The values of `open_image` without any alpha channel."""
    return values[..., :3] if values.ndim == 3 else values


def _open(data: bytes) -> Image.Image:
    return Image.open(BytesIO(data), formats=FORMATS)


def _from_deep(values: np.ndarray, scaling: Scaling) -> Image.Image:
    pixels = scaled(colour_of(values), scaling)
    if values.shape[2:] == (4,):
        alpha, (_, white) = values[..., 3], scaling.range_of(values)
        opaque = white if alpha.max() <= white else 65535  # the alpha may have more bits than the colours
        pixels = np.dstack([pixels, to_bytes(alpha, (0, opaque))])
    return _opaque(Image.fromarray(pixels))


def _opaque(image: Image.Image) -> Image.Image:
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def center_crop(image: Image.Image, size: int) -> Image.Image:
    """The crop of ADM (Dhariwal and Nichol, 2021), on which public ImageNet models were trained."""
    if image.size == (size, size):
        return image
    while min(image.size) >= 2 * size:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    scale = size / min(image.size)
    width, height = round(image.width * scale), round(image.height * scale)
    if width * height > MAX_PIXELS:
        raise Unreadable(f"it is so narrow that scaling it would exceed {MAX_PIXELS:,} pixels")
    left, top = (width - size) // 2, (height - size) // 2
    return image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + size, top + size))


def fit(image: Image.Image, height: int, width: int, bucketed: bool) -> Image.Image:
    """For a bucket: the largest central part of its shape, scaled bicubically."""
    if image.size == (width, height):
        return image
    if not bucketed:
        return center_crop(image, height)
    return ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)


def to_array(image: Image.Image, channels: int) -> np.ndarray:
    """uint8 (channels, height, width), for 1 or 3 channels."""
    mode = "L" if channels == 1 else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    planes = b"".join([image.tobytes("raw", band) for band in mode])  # faster than transposing in NumPy
    return np.frombuffer(planes, np.uint8).reshape(channels, image.height, image.width)


def is_picture(array: np.ndarray) -> bool:
    """Whether `from_array` understands this array."""
    planes = array.ndim == 2 or (
        array.ndim == 3 and (array.shape[0] in (1, 3) or array.shape[2] in (1, 3, 4))
    )
    return array.dtype == np.uint8 and planes and array.size > 0


def from_array(array: np.ndarray) -> Image.Image:
    """An image from uint8 (height, width), with any channels first or last."""
    if array.ndim == 3 and array.shape[0] in (1, 3):
        array = array.transpose(1, 2, 0)
    return _opaque(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))
