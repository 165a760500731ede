"""The file that describes a folder of shards."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from cafm.errors import UsageError, require
from cafm.files import write_text

NAME = "manifest.json"
UNFINISHED = ".packing"  # a folder that exists until the manifest is written
FORMAT, VERSION = "cafm-shards", 1


@dataclass(frozen=True)
class Shard:
    name: str  # a path or URL; in a manifest, the file's name
    count: int | None = None
    bytes: int | None = None


@dataclass
class Manifest:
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

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, **asdict(self)}

    def write(self, path: Path) -> None:
        write_text(path, json.dumps(self.to_json(), indent=1) + "\n")

    @classmethod
    def parse(cls, data: bytes, name: str) -> "Manifest | None":
        """None for another tool's file of the same name."""
        if FORMAT.encode() not in data:
            return None
        try:
            stored = json.loads(data)
            del stored["format"]
            version = stored.pop("version")
            require(version == VERSION, f"{name} has version {version}, not {VERSION}. Update cafm.")
            shards = [Shard(**shard) for shard in stored["shards"]]
            if not all(re.fullmatch(r"\w[\w.-]*", shard.name) for shard in shards):
                raise ValueError("a shard's name is not a plain file name")
            return cls(**{**stored, "shape": tuple(stored["shape"]), "shards": shards})
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{name} is damaged ({error}). Copy or pack the data again.") from error
