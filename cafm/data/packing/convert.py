"""Decoding, cropping and encoding items on all cores, in order and with bounded memory."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np

from cafm.core.contracts.data import ArrayInfo, Field
from cafm.data import images
from cafm.data.buckets import Size, nearest
from cafm.data.fields import Request, blaming, conform, decode_value, for_bucket
from cafm.data.npy import array_bytes, require_finite
from cafm.data.packing.items import Decode, Item, read_and_hash
from cafm.data.ranges import Scaling
from cafm.utils.errors import Unreadable

MAY_HAVE_FRAMES = frozenset({"gif", "tif", "tiff", "webp", "png"})
SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "png": {"format": "PNG", "compress_level": 1},
    "jpg": {"format": "JPEG", "quality": 95, "subsampling": 0},
}


class Converted(NamedTuple):
    """An item with the files that it becomes in a shard, by extension. There are none if it has a problem."""

    item: Item
    members: dict[str, bytes]
    more_frames: bool = False  # whether its file has frames or pages beyond the one that is packed


@dataclass(frozen=True)
class Converter:
    """Reads an item, crops its image and encodes it in the shards' format."""

    decode: Decode
    scaling: Scaling
    shape: tuple[int, ...]
    format: str  # of SAVE_OPTIONS, or "npy" for an array
    buckets: Sequence[Size] = ()
    arrays: ArrayInfo | None = None  # for samples that keep their values
    fields: Sequence[tuple[Request, Field]] = ()

    def __call__(self, item: Item) -> Converted:
        item, contents = read_and_hash(item)
        if item.problem:
            return Converted(item, {})
        try:
            members = self._members(*self.values(contents))
        except Unreadable as error:
            return Converted(item._replace(problem=str(error)), {})
        more_frames = item.extension in MAY_HAVE_FRAMES and images.has_more_frames(contents[0])
        return Converted(item, members, more_frames)

    def values(self, contents: Sequence[bytes]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Decode the bytes of a sample and of its fields into what a run will read, or raise `Unreadable`."""
        x, size, box, fields = self.decode(contents[0], self.scaling), None, images.WHOLE, self.fields
        if isinstance(x, np.ndarray):
            if x.shape != self.shape or not self.arrays:
                raise Unreadable(f"it is a {x.dtype} array of shape {x.shape}, not an image")
            x = require_finite(x)
            x = x if x.dtype.itemsize <= 4 else x.astype(self.arrays.dtype)
        else:
            channels, height, width = self.shape
            if self.buckets:
                height, width = self.buckets[int(nearest(self.buckets, x.height, x.width))]
                fields = [(r, for_bucket(field, self.buckets[0], (height, width))) for r, field in fields]
            size, box = x.size[::-1], images.kept_box(x, height, width, bool(self.buckets))
            x = images.to_array(images.fit(x, height, width, bool(self.buckets)), channels)
        further = {}
        for (request, field), data in zip(fields, contents[1:], strict=True):
            with blaming(request):
                further[request.name] = conform(decode_value(data, field["kind"]), field, size, box)
        return x, further

    def _members(self, x: np.ndarray, fields: dict[str, np.ndarray]) -> dict[str, bytes]:
        if self.format == "npy":
            members = {"npy": array_bytes(x)}
        else:  # from pixels, so without metadata
            images.from_array(x).save(file := BytesIO(), **SAVE_OPTIONS[self.format])
            members = {self.format: file.getvalue()}
        if self.buckets:
            members["json"] = json.dumps({"height": x.shape[1], "width": x.shape[2]}).encode()
        return members | {f"{name}.npy": array_bytes(value) for name, value in fields.items()}
