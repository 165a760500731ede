"""The file that describes a folder of shards."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from cafm.core.contracts.data import ArrayInfo, Field, FieldKind
from cafm.data.statistics import pooled
from cafm.utils.errors import UsageError, require
from cafm.utils.files import write_text
from cafm.utils.urls import shown

NAME = "manifest.json"
UNFINISHED = ".packing"  # a folder that exists until the manifest is written
# Version 1 lacks the checksums and `skipped`. Version 3 adds `arrays` and `fields`, and only data with them has it.
FORMAT, VERSION = "cafm-shards", 3
REQUIRED = ("format", "version", "shape", "class_names", "captions", "codec", "shards")


@dataclass(frozen=True)
class Shard:
    """One tar file, with whatever its manifest says about it."""

    name: str  # a path or URL; in a manifest, the file's name
    count: int | None = None
    bytes: int | None = None
    checksum: str | None = None

    def check_checksum(self, found: str | None) -> None:
        """Refuse a shard whose checksum is not the manifest's."""
        require(
            self.checksum in (None, found),
            f"The shard {shown(self.name)} does not have the checksum that its manifest gives: it was replaced "
            "or is damaged. Copy it again, or remove the folder and pack anew.",
        )

    def check_count(self, found: int) -> None:
        """Refuse a shard without samples, or with another number of them than the manifest's."""
        name = shown(self.name)
        require(found, f"The shard {name} holds no images (jpg, png, webp…) or .npy arrays.")
        require(
            self.count in (None, found),
            f"The shard {name} has {found} samples, but its manifest says {self.count}. Copy it again.",
        )


@dataclass
class Manifest:
    """The content of `manifest.json`."""

    shape: tuple[int, ...]  # of one sample before any codec
    class_names: list[str] = field(default_factory=list)
    class_counts: list[int] = field(default_factory=list)
    captions: bool = False
    preprocessing: dict[str, Any] = field(default_factory=dict)
    codec: dict[str, Any] | None = None
    count: int = 0
    unreadable: int = 0
    shards: list[Shard] = field(default_factory=list)
    buckets: list[list[int]] = field(default_factory=list)  # heights and widths; `shape` is then the square's
    conditioner: dict[str, Any] | None = None  # that made the stored features of the captions
    skipped: int = 0  # the source's files, or parts of them, that are in no sample
    version: int = 2
    arrays: ArrayInfo | None = None  # for samples that are no images
    fields: dict[str, Field] = field(default_factory=dict)  # further members, stored as KEY.NAME.npy

    @property
    def sample_format(self) -> tuple[object, ...]:
        """All that must agree for two folders' samples to be used together."""
        columns, axis = (self.arrays.columns, self.arrays.axis) if self.arrays else ((), 0)
        raw = bool(self.arrays) and len(self.shape) > 1
        return (
            self.shape,
            self.class_names,
            self.codec,
            self.buckets,
            self.conditioner,
            self.fields,
            columns,
            axis,
            raw,
        )

    def joined(self, others: Sequence["Manifest"]) -> "Manifest":
        """Count in the classes and the statistics of further packs of the same `sample_format`."""
        parts = [self, *others]
        counts = list(map(sum, zip(*(part.class_counts for part in parts), strict=False)))
        arrays = [part.arrays for part in parts if part.arrays]
        if len(arrays) < len(parts):  # vectors that were packed without statistics, which a run measures
            return replace(self, class_counts=counts, arrays=None)
        return replace(self, class_counts=counts, arrays=pooled(arrays, [part.count for part in parts]))

    def write(self, path: Path) -> None:
        """Write the manifest, whole or not at all."""
        values = {"format": FORMAT, "version": self.version, **asdict(self)}
        if self.arrays or self.fields:
            values["version"] = VERSION
        else:
            del values["arrays"], values["fields"]
        write_text(path, json.dumps(values, indent=1) + "\n")

    @classmethod
    def parse(cls, data: bytes, name: str) -> "Manifest | None":
        """Read and check a manifest. Return None for another tool's file of the same name."""
        try:
            if is_ours(data):
                return cls._from_json(json.loads(data), name)
            if not _is_foreign(data):
                raise ValueError("it describes nothing")
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            remedy = "" if is_ours(data) else " If it is another tool's file, move it away."
            raise UsageError(f"{name} is damaged ({error}). Copy or pack the data again.{remedy}") from error
        return None

    @classmethod
    def _from_json(cls, stored: dict[str, Any], name: str) -> "Manifest":
        version = stored["version"]
        require(version <= VERSION, f"{name} has version {version}, newer than {VERSION}. Update cafm.")
        if missing := [key for key in REQUIRED if key not in stored]:
            raise ValueError(f"it lacks {missing[0]}")
        del stored["format"]
        shards = [Shard(**shard) for shard in stored["shards"]]
        if arrays := stored.get("arrays"):
            values: Any = {key: tuple(x) if isinstance(x, list) else x for key, x in dict(arrays).items()}
            stored["arrays"] = ArrayInfo(**values)
        manifest = cls(**{**stored, "shape": tuple(stored["shape"]), "shards": shards})
        if wrong := [key for key, valid in manifest._validity().items() if not valid]:
            raise ValueError(f"its {wrong[0]} cannot be right")
        return manifest

    def _validity(self) -> dict[str, bool]:
        names, counts = self.class_names, self.class_counts
        return {
            "version": _are_counts([self.version], least=1),
            "shape": len(self.shape) > 0 and _are_counts(list(self.shape), least=1),
            "class_names": isinstance(names, list) and all(isinstance(name, str) for name in names),
            "class_counts": _are_counts(counts) and len(counts) <= len(names),
            "captions": isinstance(self.captions, bool),
            "preprocessing": isinstance(self.preprocessing, dict),
            "codec": _is_signature(self.codec),
            "conditioner": _is_signature(self.conditioner),
            "counts": _are_counts([self.count, self.unreadable, self.skipped]),
            "buckets": all(_are_counts(size, least=1) and len(size) == 2 for size in self.buckets),
            "arrays": self.arrays is None or _describes(self.arrays, self.shape),
            "fields": isinstance(self.fields, dict) and all(map(_is_field, self.fields.values())),
            "shards": all(map(_is_entry, self.shards)) and bool(self.shards or not self.count),
        }


def is_ours(data: bytes) -> bool:
    """Whether `cafm pack` wrote this, even if a part of it is damaged."""
    return FORMAT.encode() in data or (b'"class_counts"' in data and b'"shards"' in data)


def _is_foreign(data: bytes) -> bool:
    """Whether this is another tool's JSON or JSON lines, or the web page that some servers always send."""
    text = data.decode("utf-8-sig").lstrip()
    if text.startswith("<"):
        return True
    first, _ = json.JSONDecoder().raw_decode(text)
    return isinstance(first, dict | list) and bool(first)


def _are_counts(values: Any, least: int = 0) -> bool:
    return isinstance(values, list) and all(type(value) is int and value >= least for value in values)


def _is_signature(value: Any) -> bool:
    return value is None or (isinstance(value["component"], str) and isinstance(value["arguments"], dict))


def _describes(arrays: Any, shape: tuple[int, ...]) -> bool:
    if not isinstance(arrays, ArrayInfo) or arrays.axis not in (None, *range(len(shape))):
        return False
    channels = 1 if arrays.axis is None else shape[arrays.axis]
    return (
        len(arrays.mean) == len(arrays.std) == channels
        and all(map(math.isfinite, arrays.mean + arrays.std))
        and min(arrays.std) >= 0
        and len(arrays.columns) in (0, channels)
        and all(isinstance(name, str) for name in (*arrays.columns, arrays.label_column or ""))
        and _are_counts(list(arrays.class_counts))
        and set(arrays.whole) <= set(range(channels))
    )


def _is_field(value: Any) -> bool:
    return (
        value["kind"] in get_args(FieldKind)
        and _are_counts(value["shape"])
        and (value["kind"] == "array" or len(value["shape"]) == 3)
        and value["dtype"] in ("bool", "uint8", "int64", "float32")
    )


def _is_entry(shard: Shard) -> bool:
    return bool(
        re.fullmatch(r"\w[\w.-]*", shard.name)  # a plain file name
        and _are_counts([number for number in (shard.count, shard.bytes) if number is not None])
        and (shard.checksum is None or re.fullmatch(r"[0-9a-f]{64}", shard.checksum))
    )
