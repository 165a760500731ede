"""Images in folders, with classes from the folders' names and captions from files beside them."""

import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from stat import S_ISREG

from PIL import Image

from cafm.data.images import EXTENSIONS, FORMATS
from cafm.data.packing.items import Collection, Item
from cafm.data.packing.tables import Row, read_table
from cafm.errors import require
from cafm.imagenet import imagenet_synsets

LITTER = frozenset({"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "lost+found"})
# Pictures too, so they are listed as unreadable, not passed over.
PICTURES = EXTENSIONS | {
    *("heic", "heif", "avif", "jxl", "jp2", "psd", "svg", "exr"),
    *("dng", "cr2", "cr3", "nef", "arw", "orf", "raf", "rw2", "jpg_large"),
}
SPLITS = frozenset({"val", "valid", "validation", "test"})

log = logging.getLogger(__name__)


class Folder:
    def __init__(self, root: Path, out: Path, class_depth: int | None) -> None:
        self.root, self.out = root, out.resolve()
        self.others: Counter[str] = Counter()
        self.depth = self._class_depth() if class_depth is None else class_depth

    def collection(self, table: Path | None) -> Collection:
        if table is None:
            return Collection(self._found(), numbered=False)
        labelled = any(row.label is not None for row in read_table(table))
        return Collection(self._listed(table, labelled), numbered=labelled)

    def _found(self) -> Iterator[Item]:
        self.others.clear()
        for name in self._pictures():
            item = self._item(name, self._class_of(name))
            try:
                yield item._replace(text=_sidecar(item.file))
            except UnicodeDecodeError:
                yield item._replace(problem="its caption is not UTF-8 text")
        if self.others:
            kinds = ", ".join(f"{count} .{kind}" for kind, count in self.others.most_common(8))
            log.info("Files that are not images, passed over: %s.", kinds)

    def _listed(self, table: Path, labelled: bool) -> Iterator[Item]:
        rows = 0
        for row in read_table(table):
            rows += 1
            name = self._name_of(row, table)
            item = self._item(name, row.label if labelled else self._class_of(name))
            yield item._replace(name=f"{name} (row {rows})", text=row.text)
        if (pictures := sum(1 for _ in self._pictures())) > rows:
            log.warning(
                "%s holds %d images, but only the %d in %s are packed.", self.root, pictures, rows, table
            )

    def _name_of(self, row: Row, table: Path) -> str:
        root = self.root.absolute()
        name = os.path.relpath(root / row.file.replace("\\", "/"), root)
        require(
            not name.startswith(".." + os.sep),
            f"{table}, line {row.line}: {row.file} lies outside {self.root}. "
            "Give the images' folder as the source, and the table with --table.",
        )
        spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
        return next((s for s in spellings if os.path.lexists(root / s)), name)

    def _item(self, name: str, label: str | None) -> Item:
        file = f"{self.root}/{name}"
        try:
            status = os.stat(file)  # noqa: PTH116 (Path interns every name, which costs memory)
        except (OSError, ValueError) as error:
            return Item(name, problem=getattr(error, "strerror", None) or str(error))
        problem = None if S_ISREG(status.st_mode) else "it is not a regular file"
        return Item(name, file, 0, status.st_size, label, None, status.st_mtime_ns, problem)

    def _class_of(self, name: str) -> str | None:
        folders = name.split("/")[:-1]
        return folders[self.depth - 1] if 0 < self.depth <= len(folders) else None

    def _class_depth(self) -> int:
        """The first level with several folders of images. Without one, there are no classes."""
        prefix, depth = "", 1
        while True:
            folders = [e.name for e in self._entries(prefix) if e.is_dir()]
            folders = [name for name in folders if next(self._pictures(f"{prefix}{name}/"), None)]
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

    def _pictures(self, prefix: str = "", parents: tuple[Path, ...] = ()) -> Iterator[str]:
        """Names relative to the root. Links are followed, unless they lead back up."""
        here = (self.root / prefix).resolve()
        if here in parents or here == self.out or (prefix and self.root.resolve().is_relative_to(here)):
            return
        for entry in self._entries(prefix):
            kind = entry.name.rpartition(".")[2].lower() if "." in entry.name else "(none)"
            if entry.is_dir():
                yield from self._pictures(f"{prefix}{entry.name}/", (*parents, here))
            elif kind in PICTURES or (kind == "(none)" and entry.is_file() and _looks_like_a_picture(entry)):
                yield prefix + entry.name
            elif kind != "txt":
                self.others[kind] += 1

    def _entries(self, prefix: str) -> Iterator[os.DirEntry[str]]:
        with os.scandir(self.root / prefix) as entries:
            yield from (e for e in entries if not e.name.startswith(".") and e.name.lower() not in LITTER)


def _looks_like_a_picture(entry: os.DirEntry[str]) -> bool:
    try:
        Image.open(entry.path, formats=FORMATS).close()
    except Image.UnidentifiedImageError:
        return False
    except (OSError, Image.DecompressionBombError):
        pass  # it is listed with its problem later
    return True


def _sidecar(image: str) -> str | None:
    stem, _ = os.path.splitext(image)  # noqa: PTH122
    for name in (f"{image}.txt", f"{stem}.txt", f"{stem}.TXT") if image else ():
        if os.path.isfile(name):  # noqa: PTH113
            return Path(name).read_text(encoding="utf-8-sig").strip()
    return None
