"""Telling what kind of source a path is."""

import logging
from pathlib import Path

from cafm.data.locate import is_shard, require_present
from cafm.data.manifest import NAME, Manifest
from cafm.data.packing import tables
from cafm.data.packing.arrays import array_collection, arrays_in, is_array_file
from cafm.data.packing.folders import PICTURES, Folder
from cafm.data.packing.items import Collection
from cafm.data.packing.shards import shard_collection
from cafm.data.tars import SUFFIXES
from cafm.errors import require

log = logging.getLogger(__name__)


def open_source(
    source: str, out: Path, scratch: Path, table: Path | None, labels: Path | None, class_depth: int | None
) -> Collection:
    require_present(source)
    path = Path(source).expanduser()
    if path.is_dir() and (found := arrays_in(path)):
        log.info("Reading %s.", found)
        path = found
    if path.is_file() and is_array_file(path):
        require(table is None and class_depth is None, "--table and --class-depth are for folders of images.")
        return array_collection(path, labels, scratch)
    require(labels is None, "--labels is for NumPy and IDX files. For a folder of images, use --table.")
    if path.is_file() and path.suffix.lower() in tables.SUFFIXES:
        return Folder(path.parent, out, class_depth or 0).collection(path)
    if path.is_dir() and not holds_shards(path):
        if table := None if table == Path("none") else table or tables.table_in(path):
            log.info("Reading %s. To pack without it: --table none", table)
        return Folder(path, out, class_depth).collection(table)
    require(
        not path.is_file() or path.name == NAME or is_shard(path.name),
        f"{source} cannot be packed. Give a folder, a table ({', '.join(tables.SUFFIXES)}), "
        f"an .npy, .npz or IDX file, or shards ({', '.join(SUFFIXES)}).",
    )
    require(table is None and class_depth is None, "--table and --class-depth are for folders of images.")
    return shard_collection(source, scratch)


def holds_shards(folder: Path) -> bool:
    """An archive left beside the images that came out of it does not count, nor do pictures beside a pack."""
    if (manifest := folder / NAME).is_file() and Manifest.parse(manifest.read_bytes(), str(manifest)):
        return True
    shards = False
    for path in folder.iterdir():
        if not path.name.startswith((".", "_")) and (path.is_dir() or path.suffix[1:].lower() in PICTURES):
            return False
        shards = shards or is_shard(path.name)
    return shards
