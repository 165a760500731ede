"""`sampling.json`, which records how the samples in a folder were drawn."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, get_type_hints

from cafm.core.type_checks import conform, describe
from cafm.utils.errors import UsageError, require
from cafm.utils.files import write_text

VERSION = 3  # adds `arrays` and the format csv. Samples of other kinds are still recorded as version 2.
NAME, GRID, IMAGES, ARCHIVE = "sampling.json", "grid.png", "images", "samples.npz"
TABLE = "samples.csv"

Format = Literal["grid", "png", "npz", "csv"]


@dataclass(frozen=True)
class SamplingRecord:
    """The content of `sampling.json`. A job may resume in a folder only if its record is the same."""

    model: str  # a digest of the weights and of how they are used
    format: Format
    count: int
    seed: int
    protocol: dict[str, Any]
    conditions: str  # a digest
    labels: list[int] | None  # each sample's class
    finished: bool = False
    class_names: list[str] = field(default_factory=list)
    parts: dict[str, str] = field(default_factory=dict)  # digests of the model's other parts; since version 2
    arrays: list[str] | None = None  # for samples in their own units: a table's columns, or an empty list
    label_column: str | None = None  # of that table

    def write(self, folder: Path) -> None:
        """Write the record into a folder of samples."""
        values = {"version": VERSION, **asdict(self)}
        if self.arrays is None:
            values["version"] = 2
            del values["arrays"], values["label_column"]
        write_text(folder / NAME, json.dumps(values) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "SamplingRecord | None":
        """Read a folder's record, or return None if it has none."""
        if not (path := folder / NAME).is_file():
            return None
        try:
            stored = json.loads(path.read_bytes())
            version = conform(stored.pop("version"), int)
            require(version <= VERSION, f"{path} has version {version}, not {VERSION}. Update cafm.")
            record = cls(**stored)
            record._check_types()
            return record
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UsageError(f"{path} is damaged ({error}). Sample again into another folder.") from error

    def _check_types(self) -> None:
        for name, annotation in get_type_hints(SamplingRecord).items():
            try:
                conform(getattr(self, name), annotation)
            except TypeError:
                raise TypeError(f"{name} is not {describe(annotation)}") from None
        if not isinstance(self.protocol["guidance"], int | float) or not isinstance(self.parts, dict):
            raise TypeError("its protocol is incomplete")
        if self.labels is not None and len(self.labels) != self.count:
            raise ValueError("it has not one label for each sample")
