"""Parquet files of images, as the Hugging Face Hub publishes them, as the source of a pack."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from cafm.data.fields import Request
from cafm.data.locate import file_name
from cafm.data.packing.fields import FieldFinder
from cafm.data.packing.items import Item, ItemSource, Part
from cafm.data.packing.options import Options
from cafm.data.packing.parquet_columns import Columns, choose_columns
from cafm.data.storage.download import copy_remote
from cafm.utils.errors import Unreadable, UsageError, import_extra, require
from cafm.utils.urls import is_remote, shown

BATCH_BYTES, BATCH_ROWS = 8 << 20, 1024  # of the rows that are in memory at a time

log = logging.getLogger(__name__)


def open_parquet(files: Sequence[str], scratch: Path, options: Options, finder: FieldFinder) -> ItemSource:
    """Open Parquet files with the same columns. Their images are copied to `scratch`, to be read in any order."""
    require(not options.raw, "--raw is for arrays, and Parquet files are read as images.")
    require(not finder.places, "The fields of Parquet files are their columns. Name them without =PATH.")
    reader = ParquetReader(files, scratch, options, finder)
    return ItemSource(reader.items(), class_names=reader.columns.class_names)


class ParquetReader:
    """Reads the files one after another, and a few rows at a time."""

    def __init__(self, files: Sequence[str], scratch: Path, options: Options, finder: FieldFinder) -> None:
        self.parquet = import_extra("pyarrow.parquet", "parquet")
        self.files, self.scratch, self.options, self.finder = files, scratch, options, finder
        self.downloaded: str | None = None
        with self._opened(files[0]) as file:
            self.columns = columns = self._columns(file, files[0])
            unused = [name for name in file.schema_arrow.names if name not in columns.used]
        roles = {"images": columns.image, "labels": columns.label, "captions": columns.caption}
        log.info(
            "Reading %s.%s",
            ", ".join(f"{role} from the column {name}" for role, name in roles.items() if name),
            f" These columns are not used: {', '.join(unused)}." if unused else "",
        )

    def items(self) -> Iterator[Item]:
        """Yield an item for each row, or for each of its captions."""
        with (self.scratch / "images").open("wb") as copy:
            for number, address in enumerate(self.files):
                name = file_name(address)
                for row, cells in enumerate(self._rows(address)):
                    yield from self._items_of(cells, f"{name}: row {row} ({number})", copy)

    def _rows(self, address: str) -> Iterator[dict[str, Any]]:
        with self._opened(address) as file:
            require(
                self._columns(file, address) == self.columns,
                f"{shown(address)} has other columns or class names than {shown(self.files[0])}. Pack them apart.",
            )
            for group in range(file.num_row_groups):
                about = file.metadata.row_group(group)
                rows = min(BATCH_ROWS, math.ceil(BATCH_BYTES * about.num_rows / (about.total_byte_size or 1)))
                for batch in file.iter_batches(rows or 1, [group], self.columns.used, use_threads=False):
                    yield from batch.to_pylist()

    def _items_of(self, cells: dict[str, Any], name: str, copy: IO[bytes]) -> Iterator[Item]:
        columns = self.columns
        try:
            data = _content(cells[columns.image], "image")
            label = self._label(cells[columns.label]) if columns.label else None
            parts = [
                self._field(cells[c], r, copy)
                for c, r in zip(columns.fields, self.finder.requests, strict=True)
            ]
        except Unreadable as error:
            yield Item(name, problem=str(error))
            return
        file, start, size = _append(copy, data)
        extension = "jpg" if data.startswith(b"\xff\xd8") else "png"  # any other may be deep or animated
        cell = cells[columns.caption] if columns.caption else None
        captions = [text.strip() for text in (cell if isinstance(cell, list) else [cell]) if text]
        for count, text in enumerate(captions or [None], 1):
            unique = name if count == 1 else f"{name} ({count})"
            yield Item(unique, file, start, size, label, text, extension=extension, fields=parts)

    def _label(self, cell: Any) -> str | None:
        """Return a cell as a label. The Hub gives −1 to samples whose label is withheld, and pandas NaN."""
        if cell is None or cell == -1 or (isinstance(cell, float) and math.isnan(cell)):
            return None
        if (names := self.columns.class_names) and cell not in range(len(names)):
            raise Unreadable(f"its label {cell!r} is none of the {len(names)} classes")
        return str(cell).strip() or None

    def _field(self, cell: Any, request: Request, copy: IO[bytes]) -> Part:
        if cell is None or isinstance(cell, bytes | dict):
            return _append(copy, _content(cell, f"field {request.name}"))
        return self.finder.from_json(request, cell)

    def _columns(self, file: Any, address: str) -> Columns:
        fields = [request.member for request in self.finder.requests]
        return choose_columns(file.schema_arrow, shown(address), self.options, fields)

    @contextmanager
    def _opened(self, address: str) -> Iterator[Any]:
        """Open a file so that its pages are read as they are needed. A remote one replaces the last download."""
        path = self.scratch / "download" if is_remote(address) else Path(address)
        if is_remote(address) and self.downloaded != address:
            with path.open("wb") as download:
                copy_remote(address, download)
            self.downloaded = address
        require(path.is_file(), f"{address} is no file.")
        errors = import_extra("pyarrow", "parquet").ArrowException, OSError, UnicodeDecodeError
        with path.open("rb") as raw:
            try:
                options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
                yield self.parquet.ParquetFile(raw, **options)
            except errors as error:
                raw.seek(0)
                pointer = raw.read(23) == b"version https://git-lfs"
                cause = (
                    "only a pointer of Git LFS" if pointer else f"cut, damaged or no Parquet file ({error})"
                )
                raise UsageError(f"{shown(address)} is {cause}. Download it again.") from error


def _content(cell: Any, what: str) -> bytes:
    """Return the file in a cell. A path in its place is never followed."""
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    if not data:
        outside = isinstance(cell, dict) and cell.get("path")
        raise Unreadable(f"its {what} is {'only named, not stored, in the file' if outside else 'missing'}")
    return data


def _append(copy: IO[bytes], data: bytes) -> Part:
    return copy.name, copy.tell(), copy.write(data)
