"""Finds the further members that `--fields` names, for each kind of source."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cafm.core.contracts.data import Field
from cafm.data.buckets import Size
from cafm.data.fields import Request, Value, blaming, decode_value, describe, numbers, parse_requests
from cafm.data.images import EXTENSIONS
from cafm.data.npy import array_bytes
from cafm.data.packing.items import Item, ItemSource, Part, read_item, read_part
from cafm.data.ranges import Scaling
from cafm.data.samples import as_image
from cafm.utils.errors import Unreadable, UsageError, require

PROBED = 32  # samples by which a field's kind, shape and type are settled
SUFFIXES = ("png", "npy", "jpg", *sorted(EXTENSIONS - {"png", "jpg"}), "json")  # the usual ones first


class FieldFinder:
    """Turns each field of a sample into a range of bytes in a file. Values that have none are put in `scratch`.

    Each of `texts` is NAME, NAME:KIND, or either of these followed by =PATH.
    """

    def __init__(self, texts: Sequence[str], scratch: Path) -> None:
        pairs = [text.partition("=") for text in texts]
        self.requests = parse_requests([name for name, _, _ in pairs])
        self.places = {
            request.name: Path(path).expanduser()
            for request, (_, _, path) in zip(self.requests, pairs, strict=True)
            if path
        }
        for name, place in self.places.items():
            require(place.exists(), f"{place}, the place of the field {name}, does not exist.")
        self.file = scratch / "fields"

    def inline(self, value: np.ndarray) -> Part:
        """Store a value that lies in no file of its own."""
        with self.file.open("ab") as file:
            return str(self.file), file.tell(), file.write(array_bytes(value))

    def is_sidecar(self, name: str) -> bool:
        """Whether a file is named like a field of another, as a.mask.png is."""
        _, *parts = name.rpartition("/")[2].lower().split(".")
        return len(parts) > 1 and any(request.name.lower() == parts[-2] for request in self.requests)

    def sidecar(self, request: Request, root: Path, name: str, used: set[str]) -> Part:
        """Find one field: in its own folder, in a file beside the sample's, or in the JSON file there."""
        stem = os.path.splitext(name)[0]  # noqa: PTH122
        if folder := self.places.get(request.name):
            names = [f"{stem}.{suffix}" for suffix in SUFFIXES]
        else:
            folder, names = (
                root,
                [f"{stem}.{request.member}{end}" for end in ("", *(f".{s}" for s in SUFFIXES))],
            )
        for found in names:
            if (folder / found).is_file() and (folder, found) != (root, name):
                used.add(found)
                return whole_file(folder / found)
        if (root / f"{stem}.json").is_file() and request.name not in self.places:
            used.add(f"{stem}.json")
            try:
                values = {k.lower(): v for k, v in json.loads((root / f"{stem}.json").read_bytes()).items()}
            except (ValueError, AttributeError, RecursionError):
                raise Unreadable(f"{stem}.json is not one JSON object") from None
            if (value := values.get(request.member.lower())) is not None:
                return self.from_json(request, value)
        raise Unreadable(f"its field {request.name} is missing")

    def from_json(self, request: Request, value: Any) -> Part:
        """Store a number or a list of numbers."""
        with blaming(request):
            return self.inline(numbers(value))


def whole_file(path: Path) -> Part:
    """Return the range of all of a file's bytes."""
    return str(path), 0, path.stat().st_size


def settle_fields(
    source: ItemSource, items: Iterable[Item], scaling: Scaling, target: Size | None, name: str
) -> list[tuple[Request, Field]]:
    """Settle each field from the first readable samples, whose images will be brought to the size `target`."""
    if not source.fields:
        return []
    values: list[list[Value]] = []
    sizes: list[Size | None] = []
    reason = ""
    for item in items:
        try:
            data = read_item(item)
            image = as_image(source.decode(data, scaling)) if target else None
            parts = zip(source.fields, item.fields, strict=True)
            values.append([decode_value(read_part(part), request.kind) for request, part in parts])
            sizes.append(image.size[::-1] if image else None)
        except Unreadable as error:
            reason = reason or f"{item.name}: {error}"
        if len(values) == PROBED:
            break
    if not values:
        raise UsageError(f"No sample of {name} can be read with its fields. For example, {reason}.")
    return [
        (request, describe(request, list(zip(column, sizes, strict=True)), target))
        for request, column in zip(source.fields, zip(*values, strict=True), strict=True)
    ]
