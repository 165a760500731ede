"""The file in which a folder of samples says how they were drawn."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from cafm.errors import UsageError, require
from cafm.files import write_text

VERSION = 1
NAME, GRID, IMAGES, ARCHIVE = "sampling.json", "grid.png", "images", "samples.npz"

Format = Literal["grid", "png", "npz"]


@dataclass(frozen=True)
class Record:
    model: str  # a digest of the weights and of how they are used
    format: Format
    count: int
    seed: int
    protocol: dict[str, Any]
    conditions: str  # a digest
    labels: list[int] | None  # each sample's class
    finished: bool = False
    class_names: list[str] = field(default_factory=list)

    def write(self, folder: Path) -> None:
        write_text(folder / NAME, json.dumps({"version": VERSION, **asdict(self)}) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Record | None":
        if not (path := folder / NAME).is_file():
            return None
        try:
            stored = json.loads(path.read_bytes())
            version = stored.pop("version")
            require(version == VERSION, f"{path} has version {version}, not {VERSION}. Update cafm.")
            return cls(**stored)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{path} is damaged ({error}). Sample again into another folder.") from error
