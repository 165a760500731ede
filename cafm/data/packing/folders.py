"""Images in folders, with classes from the folders' names and captions from files beside them."""

import json
import logging
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from stat import S_ISREG

from PIL import Image

from cafm.core.contracts.data import ArrayInfo
from cafm.data.fields import Request
from cafm.data.images import EXTENSIONS, FORMATS
from cafm.data.packing.fields import SUFFIXES as FIELD_SUFFIXES
from cafm.data.packing.fields import FieldFinder, whole_file
from cafm.data.packing.items import Item, ItemSource, Part
from cafm.data.packing.raw import decode_array
from cafm.data.packing.tables import TableRow, cell, only_table, read_table, report_unused_columns
from cafm.data.records import TABLES
from cafm.utils.errors import Unreadable, require
from cafm.utils.imagenet import imagenet_synsets

SYSTEM_FILES = frozenset({"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "lost+found"})
# With formats that cannot be read, so that such files are listed as unreadable and not as other files.
PICTURES = EXTENSIONS | {
    *("heic", "heif", "avif", "jxl", "jp2", "psd", "svg", "exr"),
    *("dng", "cr2", "cr3", "nef", "arw", "orf", "raf", "rw2", "jpg_large"),
}
SPLITS = frozenset({"val", "valid", "validation", "test"})
NO_IMAGE = "it is no image"

log = logging.getLogger(__name__)


class ImageFolder:
    """Lists the images below `root`, except those in `out`. Classes are the folders at `class_depth`.

    With `raw`, the samples are .npy files instead. `finder` finds their fields.
    """

    def __init__(
        self,
        root: Path,
        out: Path,
        class_depth: int | None,
        finder: FieldFinder | None = None,
        raw: bool = False,
    ) -> None:
        self.root, self.out, self.raw = root, out.resolve(), raw
        self.finder = finder or FieldFinder((), out)
        for place in self.finder.places.values():
            require(
                place.is_dir() and not place.resolve().is_relative_to(root.resolve()),
                f"{place} must be a folder outside {root}. Give the samples' own folder as the source.",
            )
        self.used: set[str] = set()  # the tables, the files that they name, and the captions that were read
        self.depth = self._class_depth() if class_depth is None else class_depth

    def collection(self, table: Path | None, find_tables: bool = False) -> ItemSource:
        """List the images, with captions and labels from `table`, or else from those that `find_tables` finds."""
        tables = {"": table} if table else {}
        if find_tables:
            tables = self._tables()
        labelled = any(row.label is not None for path in tables.values() for row in self._rows(path))
        skipped: list[str] = []
        source = ItemSource(self._items(tables, labelled, skipped), numbered=labelled, skipped=skipped)
        return replace(source, decode=decode_array, arrays=ArrayInfo()) if self.raw else source

    def _rows(self, table: Path) -> Iterator[TableRow]:
        return read_table(table, described=bool(self.finder.requests))

    def _tables(self) -> dict[str, Path]:
        """Find each table, by the folder that it describes, as in Hugging Face's train/metadata.jsonl."""
        found: dict[str, list[Path]] = defaultdict(list)
        for name, cause in self._walk():
            folder, slash, file = name.rpartition("/")
            if cause and file.lower() in TABLES:
                found[folder + slash].append(self.root / name)
        tables: dict[str, Path] = {}
        for prefix in sorted(found):
            if _described_by(prefix, tables) is None:  # the outermost one counts
                tables[prefix] = only_table(found[prefix])
        if tables:
            more = f" and {len(tables) - 1:,} more" if len(tables) > 1 else ""
            log.info("Reading %s%s. To pack without tables: --table none", min(tables.values()), more)
        return tables

    def _items(self, tables: dict[str, Path], labelled: bool, skipped: list[str]) -> Iterator[Item]:
        for prefix, table in tables.items():
            self.used.add(os.path.relpath(table, self.root))
            for number, row in enumerate(self._rows(table), 1):
                name = self._name_of(row, prefix, table)
                self.used.add(name)
                item = self._item(name, row.label if labelled else self._class_of(name))
                item = item._replace(text=row.text) if row.text else self._with_sidecar(item)
                yield self._with_fields(item, (row, prefix, table))._replace(name=f"{name} (row {number})")
            report_unused_columns(table, [request.member for request in self.finder.requests])
        others = []
        for name, cause in self._walk():
            if cause is None and (listing := _described_by(name, tables)):
                cause = f"it has no row in {listing.name}"
            if cause is None:
                item = self._item(name, None if labelled else self._class_of(name))
                yield self._with_fields(self._with_sidecar(item))
            else:
                others.append((name, cause))
        # Only now is it known which captions belong to an image.
        others = [(name, cause) for name, cause in others if name not in self.used]
        skipped += [f"{name}: {cause}" for name, cause in others]
        if kinds := Counter(_extension(name) or "(none)" for name, cause in others if cause == NO_IMAGE):
            counts = ", ".join(f"{count} .{kind}" for kind, count in kinds.most_common(8))
            log.info("Files that are not images, passed over: %s.", counts)

    def _name_of(self, row: TableRow, prefix: str, table: Path) -> str:
        root = self.root.absolute()
        name = os.path.relpath(root / prefix / row.file.replace("\\", "/"), root)
        require(
            not name.startswith(".." + os.sep),
            f"{table}, line {row.line}: {row.file} lies outside {self.root}. "
            "Give the images' folder as the source, and the table with --table.",
        )
        spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
        return next((s for s in spellings if os.path.lexists(root / s)), name)

    def _with_sidecar(self, item: Item) -> Item:
        """Give the item the caption in the file beside it, if there is one."""
        stem, _ = os.path.splitext(item.name)  # noqa: PTH122
        for name in (f"{item.name}.txt", f"{stem}.txt", f"{stem}.TXT", f"{stem}.caption"):
            if item.file and os.path.isfile(file := f"{self.root}/{name}"):  # noqa: PTH113
                self.used.add(name)
                try:
                    return item._replace(text=Path(file).read_text(encoding="utf-8-sig").strip())
                except UnicodeDecodeError:
                    return item._replace(problem="its caption is not UTF-8 text")
        return item

    def _with_fields(self, item: Item, listed: tuple[TableRow, str, Path] | None = None) -> Item:
        """Give the item its fields: from the row in which a table lists it, or else from files like its own."""
        if item.problem or not self.finder.requests:
            return item
        try:
            return item._replace(
                fields=[self._field(each, item.name, listed) for each in self.finder.requests]
            )
        except Unreadable as error:
            return item._replace(problem=str(error))

    def _field(self, request: Request, name: str, listed: tuple[TableRow, str, Path] | None) -> Part:
        value = cell(listed[0].cells, [request.member]) if listed else None
        if listed is None or value is None:
            return self.finder.sidecar(request, self.root, name, self.used)
        if isinstance(value, str) and _extension(value) in FIELD_SUFFIXES:
            row, prefix, table = listed
            self.used.add(file := self._name_of(row._replace(file=value), prefix, table))
            if not (self.root / file).is_file():
                raise Unreadable(f"{file}, its field {request.name}, is missing")
            return whole_file(self.root / file)
        with suppress(ValueError, TypeError, RecursionError):  # a CSV holds numbers and lists as text
            value = json.loads(value)
        return self.finder.from_json(request, value)

    def _item(self, name: str, label: str | None) -> Item:
        file = f"{self.root}/{name}"
        try:
            status = os.stat(file)  # noqa: PTH116 (Path interns every name, which costs memory)
        except (OSError, ValueError) as error:
            return Item(name, problem=getattr(error, "strerror", None) or str(error))
        problem = None if S_ISREG(status.st_mode) else "it is not a regular file"
        return Item(name, file, 0, status.st_size, label, None, status.st_mtime_ns, problem, _extension(name))

    def _class_of(self, name: str) -> str | None:
        folders = name.split("/")[:-1]
        return folders[self.depth - 1] if 0 < self.depth <= len(folders) else None

    def _class_depth(self) -> int:
        """Find the first level with several folders of images. Return 0, for no classes, if there is none."""
        prefix, depth = "", 1
        while True:
            folders = [e.name for e in self._entries(prefix) if e.is_dir() and not _is_hidden(e.name)]
            folders = [name for name in folders if self._has_pictures(f"{prefix}{name}/")]
            names = {re.sub(r"[^a-z]+$", "", name.lower()) for name in folders}  # as in train2017
            require(
                not (names & {"train", "training"} and names & SPLITS and len(names) <= 4),
                f"{self.root / prefix} holds splits ({', '.join(sorted(folders))}). Pack one of them, "
                f"or all with --class-depth {depth + 1}; for classes, --class-depth {depth}.",
            )
            if len(folders) > 1 or (folders and folders[0] in imagenet_synsets()):
                return depth
            if not folders:
                return 0
            prefix, depth = f"{prefix}{folders[0]}/", depth + 1

    def _has_pictures(self, prefix: str) -> bool:
        return any(cause is None for _, cause in self._walk(prefix))

    def _walk(self, prefix: str = "", parents: tuple[Path, ...] = ()) -> Iterator[tuple[str, str | None]]:
        """Yield each name relative to the root, with None for a picture, or else why it is passed over."""
        here = (self.root / prefix).resolve()
        if here == self.out:
            return
        if here in parents or (prefix and self.root.resolve().is_relative_to(here)):
            yield prefix, "it is a link that leads back up"
            return
        for entry in self._entries(prefix):
            name, kind = prefix + entry.name, _extension(entry.name)
            if _is_hidden(entry.name):
                yield name, "it is hidden, or belongs to the operating system"
            elif entry.is_dir():
                yield from self._walk(f"{name}/", (*parents, here))
            elif self.finder.is_sidecar(name):
                yield name, "it is no sample's field"
            elif self.raw:
                yield name, None if kind == "npy" else "it is no .npy file"
            elif kind in PICTURES or (not kind and entry.is_file() and _looks_like_a_picture(entry)):
                yield name, None
            else:
                yield name, "it is no image's caption" if kind in ("txt", "caption") else NO_IMAGE

    def _entries(self, prefix: str) -> Iterator[os.DirEntry[str]]:
        with os.scandir(self.root / prefix) as entries:
            yield from entries


def _described_by(name: str, tables: dict[str, Path]) -> Path | None:
    """Find the table of the folder that holds `name`, or of one above it."""
    prefixes = accumulate((f"{folder}/" for folder in name.split("/")[:-1]), initial="")
    return next((tables[prefix] for prefix in prefixes if prefix in tables), None)


def _extension(name: str) -> str:
    return os.path.splitext(name)[1][1:].lower()  # noqa: PTH122


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in SYSTEM_FILES


def _looks_like_a_picture(entry: os.DirEntry[str]) -> bool:
    try:
        Image.open(entry.path, formats=FORMATS).close()
    except Image.UnidentifiedImageError:
        return False
    except (OSError, Image.DecompressionBombError):
        pass  # it is listed with its problem later
    return True
