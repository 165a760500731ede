"""Decodes a sample's bytes into an array, a label and a caption. Nothing is ever unpickled."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from cafm.core.contracts.data import Field
from cafm.data import images
from cafm.data.buckets import Size
from cafm.data.fields import Request, Value, blaming, conform, decode_value, describe, numbers
from cafm.data.npy import read_array
from cafm.data.records import Record
from cafm.data.tars import Member
from cafm.utils.errors import Unreadable, UsageError, abridged

LABEL_NAMES = ("label", "cls", "class", "class_id")
TEXT_NAMES = ("caption", "text", "txt", "prompt")
MAX_CLASSES = 1_000_000

T = TypeVar("T")


class Sample(NamedTuple):
    """One decoded sample."""

    x: np.ndarray
    label: int | None
    text: str | None
    features: Tensor | None = None  # of the text: (tokens, width)
    fields: Mapping[str, np.ndarray] | None = None


@dataclass(frozen=True)
class Decoder:
    """Decodes records into samples that all have the same shape, type and fields."""

    shape: tuple[int, ...]  # as stored, so of the compressed sample where there is a codec
    dtype: str = "uint8"
    classes: int = 0  # 0 leaves labels out
    captions: bool = False
    crop: bool = False  # whether images of another size are cropped, or refused
    to_grey: bool = False  # whether one channel may be made of a colour image
    bucketed: bool = False
    features: bool = False
    # Set when only a stream's first samples were checked. A later label or caption is then refused, not dropped.
    presumed_unlabelled: bool = False
    presumed_uncaptioned: bool = False
    raw: bool = False  # whether samples are arrays of any type of number, which become `dtype`
    fields: Sequence[tuple[Request, Field]] = ()

    def __call__(self, record: Record) -> Sample:
        if self.presumed_unlabelled and raw_label(record) is not None:
            raise _unexpected(record, "label", "Shards.classes=0")
        if self.presumed_uncaptioned and has_caption(record):
            raise _unexpected(record, "caption", "Shards.captions=False")
        label = label_of(record) if self.classes else None
        if self.classes and label is None:
            raise Unreadable("it has no label")
        if label is not None and label >= self.classes:
            raise UsageError(f"{record.name} has the label {label}. Set Shards.classes to more than that.")
        text = (text_of(record) or "") if self.captions else None
        payload = payload_of(record, self.raw)
        x, features = self._array(payload, record), _features_of(record) if self.features else None
        return Sample(x, label, text, features, self._fields(payload, record) if self.fields else None)

    def _fields(self, payload: Image.Image | np.ndarray, record: Record) -> dict[str, np.ndarray]:
        size, box = None, images.WHOLE
        if self.dtype == "uint8" and (image := as_image(payload)):
            size, box = image.size[::-1], images.kept_box(image, self.shape[1], self.shape[2], self.bucketed)
        values = {}
        for request, field in self.fields:
            with blaming(request):
                values[request.name] = conform(field_of(record, request, field), field, size, box)
        return values

    def _array(self, x: Image.Image | np.ndarray, record: Record) -> np.ndarray:
        if self.raw and isinstance(x, np.ndarray):
            x = x.astype(self.dtype, copy=False)
        if self.dtype == "uint8" and len(self.shape) == 3:
            if isinstance(x, np.ndarray) and x.shape != self.shape and images.is_picture(x):
                x = images.from_array(x)
            if isinstance(x, Image.Image):
                return self._pixels(x, record)
        if not isinstance(x, np.ndarray) or x.shape != self.shape or x.dtype != self.dtype:
            raise Unreadable(f"it is not a {self.dtype} array of shape {self.shape}, as the others are")
        if x.dtype.kind == "f" and not np.isfinite(x).all():
            raise Unreadable("it holds values that are not finite")
        return x

    def _pixels(self, image: Image.Image, record: Record) -> np.ndarray:
        channels, height, width = self.shape
        if channels == 1 and image.mode != "L" and not self.to_grey:
            raise UsageError(f"{record.name} is in colour, unlike the first images. Set Shards.channels=3.")
        if image.size != (width, height):
            if not self.crop:
                raise UsageError(
                    f"{record.name} has {image.width}×{image.height} pixels, the first {width}×{height}. "
                    "Crop them all to one size with --set Shards.size=N, or with `cafm pack`."
                )
            image = images.fit(image, height, width, self.bucketed)
        return images.to_array(image, channels)


def _unexpected(record: Record, what: str, setting: str) -> UsageError:
    return UsageError(
        f"{record.name} has a {what}, unlike the first samples. Run `cafm pack` on the shards, "
        f"or ignore the {what}s with {setting}."
    )


def unless_corrupt(find: Callable[[Record], T], record: Record) -> T | None:
    """Return `find(record)`, or None for a corrupt sample, which is counted only when it is decoded."""
    try:
        return find(record)
    except Unreadable:
        return None


def check_regular(record: Record) -> None:
    """Raise `Unreadable` if any of the sample's files is a link."""
    for field, file in record.files.items():
        if not file.regular and "." not in field:  # a further member counts only if it is asked for
            raise Unreadable(f"{file.name} is a link. Make the tar with --dereference --hard-dereference")


def payload_file(record: Record) -> Member:
    """Return the sample's first image file, or else its array."""
    for field, file in record.files.items():
        if field in images.EXTENSIONS:
            return file
    if "npy" not in record.files:
        raise Unreadable("it has no image in a supported format")
    return record.files["npy"]


def payload_of(record: Record, raw: bool = False) -> Image.Image | np.ndarray:
    """Decode the sample's image or array. A `raw` array may hold any type of number."""
    check_regular(record)
    file = payload_file(record)
    return read_array(file.data, raw) if file.extension == "npy" else images.decode_image(file.data)


def as_image(payload: Image.Image | np.ndarray) -> Image.Image | None:
    """Return a payload as an image, or None if it is another array."""
    if isinstance(payload, Image.Image):
        return payload
    return images.from_array(payload) if images.is_picture(payload) else None


def further_file(record: Record, request: Request) -> Member | None:
    """Find the file that holds a field. The sample's own image is none."""
    found = map(record.further, (request.member, f"{request.name}.npy"))  # the second is how a pack has it
    file = next((file for file in found if file and file is not payload_file(record)), None)
    if file and not file.regular:
        raise Unreadable(f"{file.name} is a link")
    return file


def field_of(record: Record, request: Request, known: Field | None = None) -> Value:
    """Decode a field from its file, or else from the sample's JSON."""
    if file := further_file(record, request):
        return decode_value(file.data, known["kind"] if known else request.kind)
    if (value := _from_json(record, [request.member.lower()])) is None:
        raise Unreadable("it is missing")
    return Value(numbers(value))


def describe_field(request: Request, records: Sequence[Record], target: Size | None, name: str) -> Field:
    """Settle a field from the first samples of the data `name`, whose images are brought to the size `target`."""
    examples, reason = [], ""
    for record in records:
        try:
            image = as_image(payload_of(record)) if target else None
            examples.append((field_of(record, request), image.size[::-1] if image else None))
        except Unreadable as error:
            reason = str(error)
    if not examples:
        first = records[0]
        members = [file.name[len(first.key) + 1 :] for file in first.files.values()]
        offered = abridged([*members, *(unless_corrupt(_metadata, first) or ())], 12)
        raise UsageError(
            f"The field {request.member} cannot be read from the first samples of {name}: {reason}. "
            f"The sample {first.key} has: {offered}."
        )
    return describe(request, examples, target)


def raw_label(record: Record) -> str | None:
    """Return the label as it is written, which may be a name."""
    if "cls" in record.files:
        return record.files["cls"].data.decode("utf-8", "replace").removeprefix("\ufeff").strip()
    value = _from_json(record, LABEL_NAMES)
    return str(value) if isinstance(value, int | float | str) else None


def label_of(record: Record) -> int | None:
    """Return the sample's class number, or None if it has no label."""
    if (label := raw_label(record)) is None:
        return None
    if (number := class_number(label)) is None:
        raise Unreadable(f"its label {label[:40]!r} is no whole number from 0 to {MAX_CLASSES - 1:,}")
    return number


def class_number(label: str) -> int | None:
    """Parse a label such as "7" or "7.0". Return None if it cannot be the number of a class."""
    try:
        number = float(label)
    except ValueError:
        return None
    return int(number) if number.is_integer() and 0 <= number < MAX_CLASSES and "_" not in label else None


def captions_of(record: Record) -> list[str]:
    """Return the sample's caption, or all those of a list in its JSON."""
    if "txt" not in record.files:
        found = _from_json(record, (*TEXT_NAMES, "captions"))
        return [text for text in (found if isinstance(found, list) else [found]) if isinstance(text, str)]
    try:
        return [record.files["txt"].data.decode("utf-8-sig").strip()]
    except UnicodeDecodeError:
        raise Unreadable("its caption is not UTF-8 text") from None


def has_caption(record: Record) -> bool:
    """Whether the sample has a caption file, or a caption in its JSON."""
    return "txt" in record.files or ("json" in record.files and bool(unless_corrupt(captions_of, record)))


def text_of(record: Record) -> str | None:
    """Return the sample's only caption, or None."""
    captions = captions_of(record)
    if len(captions) > 1:
        raise UsageError(
            f"{record.name} has several captions. Run `cafm pack` on the shards, which makes a sample of each, "
            "or set Shards.captions=False."
        )
    return captions[0] if captions else None


def stated_size(record: Record) -> tuple[int, int] | None:
    """Return the height and width in the sample's JSON, where `cafm pack` and img2dataset put them."""
    if "json" not in record.files or not (values := unless_corrupt(_metadata, record)):
        return None
    size: Any = values.get("height"), values.get("width")
    return size if all(type(side) is int and 0 < side <= images.MAX_PIXELS for side in size) else None


def measured_size(record: Record) -> tuple[int, int]:
    """Return the height and width of the sample's image."""
    file = payload_file(record)
    if file.extension != "npy":
        return images.upright_size(file.data)
    if not images.is_picture(x := read_array(file.data)):
        raise Unreadable("it is no image")
    return images.from_array(x).size[::-1]


def features_bytes(features: Tensor) -> bytes:
    """Serialize a caption's features as safetensors, since NumPy has no bfloat16."""
    return save({"features": features.cpu().contiguous()})


def _features_of(record: Record) -> Tensor:
    try:
        return load(record.files["features"].data)["features"]
    except (KeyError, SafetensorError):
        raise Unreadable("the features of its caption are missing or damaged") from None


def _from_json(record: Record, names: Sequence[str]) -> Any:
    values = _metadata(record)
    return next((values[name] for name in names if name in values), None)


def _metadata(record: Record) -> dict[str, Any]:
    return _parse_json(record.files["json"].data) if "json" in record.files else {}


@lru_cache(1)  # a sample's label, caption and size are asked for one after another
def _parse_json(data: bytes) -> dict[str, Any]:
    try:
        values = json.loads(data)
    except (ValueError, RecursionError):
        raise Unreadable("its .json file is not valid JSON") from None
    pairs = values.items() if isinstance(values, dict) else ()
    return {name.lower(): value for name, value in pairs if value is not None}
