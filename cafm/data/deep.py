"""The values of image files with more than 8 bits, which Pillow would clip or cut to their high bytes."""

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageOps

OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def deep_values(image: Image.Image, reopen: Callable[[], Image.Image]) -> np.ndarray | None:
    """An unloaded image's upright values, as (H, W) or (H, W, 3 or 4); None if it has only 8 bits."""
    if image.mode == "F" or image.mode.startswith("I"):
        return _upright(image)
    layout = _layout(image)
    if layout == "LA;16B":
        grey, alpha = np.moveaxis(_upright(_with_layout(image, "RGBA")).view(">u2"), -1, 0)
        return np.dstack([grey, grey, grey, alpha])
    if not re.fullmatch(r"RGB[AX]?;16[BLN]", layout):
        return None
    # Pillow keeps each value's high byte. Told the opposite byte order, it keeps the low one.
    high = _upright(_with_layout(image, layout))
    low = _upright(_with_layout(reopen(), layout[:-1] + OTHER_ORDER[layout[-1]]))
    values = high.astype(np.uint16) << 8 | low
    return values if layout.startswith("RGBA") else values[..., :3]


def _layout(image: Any) -> str:
    """Pillow's name for the order of the bytes in the file, such as RGB;16B."""
    if not image.tile:
        return ""
    decoder, _, _, arguments = image.tile[0]
    if decoder == "ppm" and arguments == ("RGB", 65535):
        return "RGB;16B"
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _with_layout(image: Any, layout: str) -> Image.Image:
    for number, tile in enumerate(image.tile):
        decoder, box, offset, arguments = tile
        if decoder == "ppm":
            decoder, arguments = "raw", None
        arguments = (layout, *arguments[1:]) if isinstance(arguments, tuple) else layout
        image.tile[number] = getattr(tile, "_make", tuple)(
            (decoder, box, offset, arguments)
        )  # named since 11
    return image


def _upright(image: Image.Image) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image)
