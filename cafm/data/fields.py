"""A sample's further members: masks, small images, arrays and JSON numbers, which follow its image's crop."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, get_args

import numpy as np
from PIL import Image

from cafm.core.contracts.data import Field, FieldKind
from cafm.data import images
from cafm.data.buckets import Size
from cafm.data.npy import read_array, require_finite
from cafm.utils.errors import Unreadable, UsageError, abridged, require

RESERVED = frozenset({"x", "label", "text", "features", "tokens", "mirrored", "component"})
MAX_MASK_COLOURS = 64  # a colour image with more is taken for a photograph


class Request(NamedTuple):
    """A field as a user names it, such as "mask", "mask.png" or "depth:image"."""

    name: str  # in a batch
    member: str  # the end of its file's name, with or without the extension, or its key in the JSON file
    kind: FieldKind | None


class Value(NamedTuple):
    """One sample's field as its file holds it."""

    array: np.ndarray  # (C, H, W) if it comes from an image file
    kind: FieldKind | None = None  # what an image file seems to be; None for an array


def parse_requests(texts: Sequence[str]) -> list[Request]:
    """Parse the values of `Shards.fields` or `--fields`."""
    requests = []
    for text in texts:
        member, _, kind = text.partition(":")
        name = member.partition(".")[0]
        require(
            re.fullmatch(r"[A-Za-z0-9_-]{1,60}", name) and kind in ("", *get_args(FieldKind)),
            f"{text!r} names no field. Write NAME, NAME:image, NAME:mask or NAME:array, "
            "with letters, digits, - and _ in the name.",
        )
        require(name.lower() not in RESERVED, f"A field cannot be called {name}, which cafm uses itself.")
        requests.append(Request(name, member, kind or None))  # type: ignore[arg-type]
    names = [request.name.lower() for request in requests]
    require(len(set(names)) == len(names), f"Two of the fields {', '.join(texts)} have the same name.")
    return requests


def decode_value(data: bytes, kind: FieldKind | None = None) -> Value:
    """Decode an .npy, JSON or image file. A palette image gives its indices, unless `kind` is "image"."""
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return Value(read_array(data, any_numbers=True))
    if data.removeprefix(b"\xef\xbb\xbf").lstrip()[:1] in tuple(bytes([c]) for c in b"[{-0123456789"):
        try:
            return Value(numbers(json.loads(data)))
        except (ValueError, RecursionError):
            raise Unreadable("it is not valid JSON") from None
    values, smooth = images.stored_values(data, palette=kind != "image", few_colours=MAX_MASK_COLOURS)
    return Value(values, "image" if smooth else "mask")


def numbers(value: Any) -> np.ndarray:
    """Convert a JSON number, or nested lists of them, to float32."""
    try:
        if (array := np.array(value)).dtype.kind in "biuf":
            with np.errstate(over="ignore"):
                return array.astype(np.float32)
    except ValueError:  # lists of unequal lengths
        pass
    raise Unreadable(f"{json.dumps(value)[:40]} is neither a number nor a list of numbers")


def describe(request: Request, examples: Sequence[tuple[Value, Size | None]], target: Size | None) -> Field:
    """Settle a field's kind, shape and type from some samples' values, each with the size of its image.

    `target` is the size to which the images are brought; None if the samples are no images.
    """
    value, size = max(examples, key=lambda example: len(example[0].array) if example[0].kind else 0)
    seen: FieldKind | None = "image" if any(v.kind == "image" for v, _ in examples) else value.kind
    kind = request.kind or seen or _kind_of_array(request, value.array, size)
    shape, dtype = value.array.shape, _usual_type(np.result_type(*(v.array.dtype for v, _ in examples)))
    if kind != "array":
        try:
            shape = _channels_first(value, size).shape
        except Unreadable as error:
            raise UsageError(
                f"The field {request.name} cannot follow its image: {error}. "
                f"To pass it on unchanged, name it {request.member}:array."
            ) from None
        if size and target and size != target:
            shape = (shape[0], *_scaled(target, max(shape[1:]) / max(size)))
    return {"kind": kind, "shape": list(shape), "dtype": dtype}


def packed_field(request: Request, packed: Mapping[str, Field], name: str) -> Field:
    """Find a field among those that the manifest of the data `name` lists."""
    require(
        request.name in packed,
        f"{name} has no field {request.name}, only: {abridged(packed) or 'none'}. "
        f"Pack the data with --fields {request.member}.",
    )
    field = packed[request.name]
    require(
        request.kind in (None, field["kind"]),
        f"The field {request.name} of {name} was packed as {field['kind']}, not as {request.kind}.",
    )
    return field


def for_bucket(field: Field, square: Size, bucket: Size) -> Field:
    """Return a field as it is beside the images of another bucket than the square one."""
    if field["kind"] == "array":
        return field
    channels, height, _ = field["shape"]
    return {**field, "shape": [channels, *_scaled(bucket, height / square[0])]}


def conform(
    value: Value, field: Field, size: Size | None = None, box: images.Box = images.WHOLE
) -> np.ndarray:
    """Bring a value to its field's shape and type, or raise `Unreadable`.

    With the `size` of its sample's image, an image or mask is cropped to the same `box` and scaled.
    """
    x, shape, dtype = value.array, tuple(field["shape"]), np.dtype(field["dtype"])
    if field["kind"] != "array" and (x.shape != shape or box != images.WHOLE):
        x = _channels_first(value, size, shape[0])
        if field["kind"] == "image" and value.kind and (len(x), shape[0]) == (1, 3):
            x = x.repeat(3, axis=0)  # a grey picture among coloured ones
        if size:
            x = _resampled(x, box, shape[1:], smooth=field["kind"] == "image")
    if x.shape != shape:
        raise Unreadable(f"it has the shape {x.shape}, not {shape}")
    if x.dtype != dtype and ((value.kind and x.dtype == np.uint8) or not _converts(x.dtype, dtype)):
        raise Unreadable(f"it holds {x.dtype}, not {dtype}")
    return require_finite(x).astype(dtype, copy=False)


@contextmanager
def blaming(request: Request) -> Iterator[None]:
    """Name the field in the message of an `Unreadable` within the block."""
    try:
        yield
    except Unreadable as error:
        raise Unreadable(f"its field {request.name} is unusable: {error}") from error


def _converts(found: np.dtype, wanted: np.dtype) -> bool:
    return wanted.kind == "f" or (wanted == np.int64 and found.kind in "biu")


def _usual_type(dtype: np.dtype) -> str:
    """Choose among the few types that torch handles everywhere."""
    if dtype in (np.uint8, np.bool_):
        return dtype.name
    return "float32" if dtype.kind == "f" else "int64"


def _kind_of_array(request: Request, x: np.ndarray, size: Size | None) -> FieldKind:
    """Take an array of its image's size for a map. Refuse one that only has its proportions."""
    if size is None or x.ndim not in (2, 3):
        return "array"
    if size in (x.shape[-2:], x.shape[:2]):
        return "image" if x.dtype.kind == "f" else "mask"
    member = request.member
    require(
        not (_proportional(x.shape[-2:], size) or _proportional(x.shape[:2], size)),
        f"The field {request.name} has the shape {x.shape}, so it may be a map of its image. Name it "
        f"{member}:image or {member}:mask to crop and mirror it with the image, or else {member}:array.",
    )
    return "array"


def _channels_first(value: Value, size: Size | None, channels: int | None = None) -> np.ndarray:
    """Return a map as (C, H, W). Its sides must have the proportions of `size`."""
    x = value.array[None] if value.array.ndim == 2 else value.array
    if x.ndim != 3 or not x.size:
        raise Unreadable(f"it has the shape {x.shape}, which is not that of an image")
    layouts = [x] if value.kind or value.array.ndim == 2 else [x, x.transpose(2, 0, 1)]
    layouts.sort(key=lambda layout: (len(layout) != channels, len(layout)))
    for layout in layouts:
        if size is None or _proportional(layout.shape[1:], size):
            return layout
    _, height, width = layouts[0].shape
    raise Unreadable(f"it has {width}×{height} pixels, and its image {size[1]}×{size[0]}")  # type: ignore[index]


def _proportional(sides: Sequence[int], size: Size) -> bool:
    """Whether the sides are those of `size` at one scale, to within rounding."""
    return abs(sides[0] * size[1] - sides[1] * size[0]) <= max(size) - 1 + (size[0] != size[1]) * min(size)


def _scaled(size: Size, scale: float) -> Size:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _resampled(x: np.ndarray, box: images.Box, sides: Sequence[int], smooth: bool) -> np.ndarray:
    """Scale the `box` of x (C, H, W) to `sides`: bicubically if `smooth`, or else keeping its values."""
    (height, width), (left, top, right, bottom) = sides, box
    if box == images.WHOLE and x.shape[1:] == (height, width):
        return x
    if not smooth:
        rows = x.shape[1] * (top + (bottom - top) * (np.arange(height) + 0.5) / height)
        columns = x.shape[2] * (left + (right - left) * (np.arange(width) + 0.5) / width)
        return x[:, rows.astype(int)[:, None], columns.astype(int)]
    area = (left * x.shape[2], top * x.shape[1], right * x.shape[2], bottom * x.shape[1])
    planes = (Image.fromarray(plane if x.dtype == np.uint8 else plane.astype(np.float32)) for plane in x)
    scaled = np.array([plane.resize((width, height), Image.Resampling.BICUBIC, area) for plane in planes])
    scaled = scaled.clip(x.min(), x.max())  # an overshoot could make a depth negative
    return (scaled if x.dtype.kind == "f" else scaled.round()).astype(x.dtype)
