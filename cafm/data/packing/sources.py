"""Telling what kind of source a path is."""

import logging
import os
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from cafm.data.locate import is_shard, require_present
from cafm.data.manifest import NAME, is_ours
from cafm.data.packing.arrays import array_collection, arrays_in, is_array_file, labels_beside
from cafm.data.packing.folders import PICTURES, ImageFolder
from cafm.data.packing.items import Collection
from cafm.data.packing.shards import shard_collection
from cafm.data.ranges import Range
from cafm.data.records import TABLE_SUFFIXES
from cafm.data.tars import SUFFIXES
from cafm.utils.errors import require

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    """The options of `cafm pack` that say how a source is to be understood."""

    size: int | None = None
    range: Range | None = None
    table: Path | None = None
    labels: Path | None = None
    class_depth: int | None = None


def open_source(source: str, out: Path, scratch: Path, reading: Reading) -> Collection:
    require_present(source)
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (it never raises)
    is_folder, is_file = os.path.isdir(path), os.path.isfile(path)  # noqa: PTH112, PTH113 (nor do these)
    array = arrays_in(path) if is_folder else path if is_file and is_array_file(path) else None
    require(
        array or reading.labels is None,
        "--labels is for NumPy and IDX files. For a folder of images, use --table.",
    )
    if is_file and path.suffix.lower() in TABLE_SUFFIXES:
        return ImageFolder(path.parent, out, reading.class_depth or 0).collection(path)
    if is_folder and not array and not holds_shards(path):
        table = None if reading.table == Path("none") else reading.table
        return ImageFolder(path, out, reading.class_depth).collection(
            table, find_tables=reading.table is None
        )
    require(
        array or not is_file or path.name == NAME or is_shard(path.name),
        f"{source} cannot be packed. Give a folder, a table ({', '.join(TABLE_SUFFIXES)}), "
        f"an .npy, .npz or IDX file, or shards ({', '.join(SUFFIXES)}).",
    )
    require(
        reading.table is None and reading.class_depth is None,
        "--table and --class-depth are for folders of images.",
    )
    if array:
        if is_folder:
            log.info("Reading %s.", array)
        labels = reading.labels or labels_beside(array)
        collection = array_collection(array, labels, scratch, reading.range, as_images=bool(reading.size))
        read = [array, labels]
    else:
        collection = shard_collection(source, scratch, own_range=reading.range is None)
        read = [file for file in path.iterdir() if is_shard(file.name)] if is_folder else []
    if is_folder and not _is_packed(path):
        collection.skipped += _others_in(path, {file.resolve() for file in [*read, out] if file})
    return collection


def holds_shards(folder: Path) -> bool:
    """An archive left beside the images that came out of it does not count, nor do pictures beside a pack."""
    if _is_packed(folder):
        return True
    shards = False
    for path in folder.iterdir():
        if not path.name.startswith((".", "_")) and (path.is_dir() or path.suffix[1:].lower() in PICTURES):
            return False
        shards = shards or is_shard(path.name)
    return shards


def _is_packed(folder: Path) -> bool:
    return (folder / NAME).is_file() and is_ours((folder / NAME).read_bytes())


def _others_in(folder: Path, read: Container[Path]) -> list[str]:
    others = (path for path in folder.iterdir() if path.resolve() not in read)
    return [f"{path.name}: it is not part of the data that was packed" for path in others]
