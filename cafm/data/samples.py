"""From a sample's bytes to an array, a label and a caption. Nothing is ever unpickled."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cafm.data import images
from cafm.data.images import Unreadable
from cafm.data.records import PAYLOADS, Record
from cafm.utils.errors import UsageError

LABEL_NAMES = ("label", "cls", "class", "class_id")
TEXT_NAMES = ("caption", "text", "txt", "prompt")
MAX_CLASSES = 1_000_000
ATTEMPTS = 100  # at replacing one corrupt sample


class Sample(NamedTuple):
    x: np.ndarray
    label: int | None
    text: str | None
    features: Tensor | None = None  # of the text: (tokens, width)


@dataclass(frozen=True)
class Decoder:
    """Gives every sample of a data set the same form."""

    shape: tuple[int, ...]  # as stored, so of the compressed sample where there is a codec
    dtype: str = "uint8"
    classes: int = 0  # 0 leaves labels out
    captions: bool = False
    crop: bool = False  # whether images of another size are cropped, or refused
    to_grey: bool = False  # whether one channel may be made of a colour image
    bucketed: bool = False
    features: bool = False
    # Set where only the first samples of a stream were seen to have none, so that a later one is not lost.
    presumed_unlabelled: bool = False
    presumed_uncaptioned: bool = False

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
        return Sample(self._array(record), label, text, _features_of(record) if self.features else None)

    def _array(self, record: Record) -> np.ndarray:
        x = payload_of(record)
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


def too_many_in_a_row(name: str, reason: str) -> UsageError:
    return UsageError(f"{ATTEMPTS} samples in a row are corrupt; the last was {name}: {reason}.")


def collate(samples: Sequence[Sample]) -> dict[str, Any]:
    first = samples[0]
    x = np.empty((len(samples), *first.x.shape), first.x.dtype)
    for row, sample in enumerate(samples):
        x[row] = sample.x
    columns: dict[str, Any] = {"x": x}
    if first.label is not None:
        columns["label"] = np.array([sample.label for sample in samples], dtype=np.int64)
    if first.text is not None:
        columns["text"] = np.array([sample.text for sample in samples], dtype=object)
    if features := [sample.features for sample in samples if sample.features is not None]:
        columns["features"] = pad_sequence(features, batch_first=True)
        columns["tokens"] = np.array([len(tokens) for tokens in features], dtype=np.int64)
    return columns


def check_regular(record: Record) -> None:
    for file in record.files.values():
        if not file.regular:
            raise Unreadable(f"{file.name} is a link. Make the tar with --dereference --hard-dereference")


def payload_field(record: Record) -> str:
    """The field of the sample's first image, or else of its array."""
    found = sorted((name for name in record.members if name in PAYLOADS), key="npy".__eq__)
    if not found:
        raise Unreadable("it has no image in a supported format")
    return found[0]


def payload_of(record: Record) -> Image.Image | np.ndarray:
    check_regular(record)
    field = payload_field(record)
    return read_array(record.members[field]) if field == "npy" else images.decode_image(record.members[field])


def raw_label(record: Record) -> str | None:
    """The label as written, which may be a name."""
    if "cls" in record.members:
        return record.members["cls"].decode("utf-8-sig", errors="replace").strip()
    value = _from_json(record, LABEL_NAMES)
    return str(value) if isinstance(value, int | float | str) else None


def label_of(record: Record) -> int | None:
    label = raw_label(record)
    number = None if label is None else class_number(label)
    if label is not None and number is None:
        raise Unreadable(f"its label {label[:40]!r} is no whole number from 0 to {MAX_CLASSES - 1:,}")
    return number


def class_number(label: str) -> int | None:
    """The number in "7" or "7.0", if it can be a class's."""
    try:
        number = float(label)
    except ValueError:
        return None
    return int(number) if number.is_integer() and 0 <= number < MAX_CLASSES and "_" not in label else None


def captions_of(record: Record) -> list[str]:
    """The sample's caption, or those of a list in its JSON."""
    if "txt" not in record.members:
        found = _from_json(record, (*TEXT_NAMES, "captions"))
        return [text for text in (found if isinstance(found, list) else [found]) if isinstance(text, str)]
    try:
        return [record.members["txt"].decode("utf-8-sig").strip()]
    except UnicodeDecodeError:
        raise Unreadable("its caption is not UTF-8 text") from None


def has_caption(record: Record) -> bool:
    try:
        return "txt" in record.members or bool(captions_of(record))
    except Unreadable:
        return False


def text_of(record: Record) -> str | None:
    captions = captions_of(record)
    if len(captions) > 1:
        raise UsageError(
            f"{record.name} has several captions. Run `cafm pack` on the shards, which makes a sample of each, "
            "or set Shards.captions=False."
        )
    return captions[0] if captions else None


def stated_size(record: Record) -> tuple[int, int] | None:
    """The height and width in the sample's JSON, where `cafm pack` and img2dataset put them."""
    height, width = (_from_json(record, [name]) for name in ("height", "width"))
    valid = all(type(side) is int and 0 < side <= images.MAX_PIXELS for side in (height, width))
    return (height, width) if valid else None


def measured_size(record: Record) -> tuple[int, int]:
    if found := [name for name in record.members if name in images.EXTENSIONS]:
        return images.upright_size(record.members[found[0]])
    x = payload_of(record)
    if not (isinstance(x, np.ndarray) and images.is_picture(x)):
        raise Unreadable("it is no image")
    return images.from_array(x).size[::-1]


def features_bytes(features: Tensor) -> bytes:
    """As safetensors, since NumPy has no bfloat16."""
    return save({"features": features.cpu().contiguous()})


def _features_of(record: Record) -> Tensor:
    try:
        return load(record.members["features"])["features"]
    except (KeyError, SafetensorError):
        raise Unreadable("the features of its caption are missing or damaged") from None


def array_bytes(array: np.ndarray) -> bytes:
    file = BytesIO()
    np.save(file, np.ascontiguousarray(array), allow_pickle=False)
    return file.getvalue()


def _from_json(record: Record, names: Sequence[str]) -> Any:
    try:
        values = json.loads(record.members["json"]) if "json" in record.members else None
    except (ValueError, RecursionError):
        raise Unreadable("its .json file is not valid JSON") from None
    if not isinstance(values, dict):
        return None
    stated = {name.lower(): value for name, value in values.items() if value is not None}
    return next((stated[name] for name in names if name in stated), None)


def read_array(data: bytes) -> np.ndarray:
    """As `np.load`, but without a copy and without parsing the same header for every sample."""
    start = data.find(b"\n", 10) + 1
    try:
        shape, fortran, dtype = _array_header(data[:start])
        if dtype.kind != "f" and dtype != np.uint8:
            raise ValueError(f"it holds {dtype}, not uint8 or floats")
        return np.frombuffer(data, dtype, offset=start).reshape(shape, order="F" if fortran else "C")
    except Exception as error:  # a damaged header also fails in Python's tokenizer
        raise Unreadable(f"its array is unusable: {error}") from error


@lru_cache(64)
def _array_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    file = BytesIO(header)
    return (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)
