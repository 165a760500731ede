"""Reads image files with more than 8 bits, whose values Pillow would clip or cut to their high bytes."""

import re
import sys
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image, ImageOps

OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def high_depth_values(image: Image.Image, data: bytes) -> np.ndarray | None:
    """Return the upright values of a newly opened file, as (H, W) or (H, W, 3 or 4); None if it has 8 bits."""
    if image.mode == "F" or image.mode.startswith("I"):
        return _upright(image)
    rawmode = _rawmode(image)
    if rawmode == "LA;16B":
        grey, alpha = np.moveaxis(_upright(_with_rawmode(image, "RGBA")).view(">u2"), -1, 0)
        return np.dstack([grey, grey, grey, alpha])
    if not re.fullmatch(r"RGB[AX]?;16[BLN]", rawmode):
        return None
    # Pillow keeps each value's high byte. Told the opposite byte order, it keeps the low one.
    high = _upright(_with_rawmode(image, rawmode))
    again = Image.open(BytesIO(data), formats=[str(image.format)])
    low = _upright(_with_rawmode(again, rawmode[:-1] + OTHER_ORDER[rawmode[-1]]))
    values = high.astype(np.uint16) << 8 | low
    return values if rawmode.startswith("RGBA") else values[..., :3]


def _rawmode(image: Any) -> str:
    """Return Pillow's name for the order of the bytes in the file, such as RGB;16B."""
    if not image.tile:
        return ""
    decoder, _, _, arguments = image.tile[0]
    if decoder == "ppm" and arguments == ("RGB", 65535):
        return "RGB;16B"
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _with_rawmode(image: Any, rawmode: str) -> Image.Image:
    """Make Pillow decode an unloaded image as if its bytes had this order."""
    for number, tile in enumerate(image.tile):
        decoder, box, offset, arguments = tile
        if decoder == "ppm":
            decoder, arguments = "raw", None
        arguments = (rawmode, *arguments[1:]) if isinstance(arguments, tuple) else rawmode
        make_tile = getattr(tile, "_make", tuple)  # a named tuple since Pillow 11
        image.tile[number] = make_tile((decoder, box, offset, arguments))
    return image


def _upright(image: Image.Image) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image)
