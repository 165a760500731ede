"""Samples as pictures."""

import math
from typing import Literal

import torch
from PIL import Image
from torch import Tensor, uint8

from cafm.utils.errors import require

Rounding = Literal["nearest", "half_up", "down"]

SMALLEST_TILE = 56  # pixels; smaller samples are enlarged by a whole factor
GAP = 2


def is_image(shape: tuple[int, ...]) -> bool:
    """Whether one decoded sample of this shape is a grey, RGB or RGBA image."""
    return len(shape) == 3 and shape[0] in (1, 3, 4)


def picture(sample: Tensor) -> Image.Image:
    """Turn one image (C, H, W), either uint8 or in [−1, 1], into a Pillow image."""
    require(is_image(sample.shape), f"A sample of shape {tuple(sample.shape)} is no image.")
    pixels = sample if sample.dtype == uint8 else to_bytes(sample.detach())
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy())


def grid(samples: Tensor, columns: int | None = None) -> Image.Image:
    """Lay images (N, C, H, W) out in rows on white. Without `columns` the grid is about square."""
    tiles = [picture(sample) for sample in samples]
    columns = min(columns or math.ceil(math.sqrt(len(tiles))), len(tiles))
    zoom = math.ceil(SMALLEST_TILE / max(tiles[0].size))
    width, height = (zoom * side for side in tiles[0].size)
    rows = math.ceil(len(tiles) / columns)
    sheet = Image.new(tiles[0].mode, (columns * (width + GAP) - GAP, rows * (height + GAP) - GAP), "white")
    for i, tile in enumerate(tiles):
        corner = (i % columns * (width + GAP), i // columns * (height + GAP))
        sheet.paste(tile.resize((width, height), Image.Resampling.NEAREST), corner)
    return sheet


def to_bytes(images: Tensor, rounding: Rounding = "nearest") -> Tensor:
    """Convert values in [−1, 1] to uint8.

    Each rounding keeps the order of operations of the published code that uses it, which decides the ties.
    """
    images = images.float().nan_to_num()
    if rounding == "half_up":
        return (127.5 * images + 128).clamp(0, 255).to(torch.uint8)
    levels = ((images + 1) / 2 * 255).clamp(0, 255)
    return (levels.round() if rounding == "nearest" else levels).to(torch.uint8)
