"""Telling what kind of source a path is, and reading other shards as one."""

import logging
import zlib
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from cafm.data import images
from cafm.data.images import Unreadable
from cafm.data.locate import Location, is_shard, locate
from cafm.data.manifest import NAME, Manifest
from cafm.data.packing import tables
from cafm.data.packing.arrays import array_collection, arrays_in, is_array_file
from cafm.data.packing.classes import imagenet_synsets
from cafm.data.packing.folders import PICTURES, Folder
from cafm.data.packing.items import Collection, Item
from cafm.data.remote import shown
from cafm.data.samples import payload_of, raw_label, text_of
from cafm.data.streams import stream_records
from cafm.data.tars import END, NOTES, SUFFIXES, read_records, write_record
from cafm.errors import UsageError, require

log = logging.getLogger(__name__)


def open_source(
    source: str, out: Path, scratch: Path, table: Path | None, labels: Path | None, class_depth: int | None
) -> Collection:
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
    require(
        path.exists() or not source.lower().endswith((*tables.SUFFIXES, ".npy", ".npz")),
        f"There is no file {source}.",
    )
    require(table is None and class_depth is None, "--table and --class-depth are for folders of images.")
    return _shard_collection(source, scratch)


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


def _shard_collection(source: str, scratch: Path) -> Collection:
    location = locate(source)
    manifest = location.manifest
    if manifest and manifest.codec:
        raise UsageError(f"{source} holds latents, which cannot be packed again. Start from the images.")
    return Collection(
        _shard_items(location, scratch / "samples.tar"),
        _decode_sample,
        shape=manifest.shape if manifest else None,
        class_names=manifest.class_names if manifest else (),
    )


def _shard_items(location: Location, copy: Path) -> Iterator[Item]:
    """Samples that cannot be reached by their offset are copied to a local tar."""
    seekable = location.seekable
    with copy.open("wb") as copied:
        for number, shard in enumerate(location.shards):
            shard_name = Path(shown(shard.name)).name
            synset = shard_name.partition(".")[0]  # ImageNet is distributed as one tar per class
            own_label = synset if synset in imagenet_synsets() else None
            for record in stream_records(shard):
                name = f"{shard_name}: {record.key} ({number}:{record.start})"
                file, start, end = shard.name, record.start, record.end
                if not seekable:
                    file, start = str(copy), copied.tell()
                    write_record(copied, "x", {k: v for k, v in record.members.items() if k not in NOTES})
                    end = copied.tell()
                stamp = sum(map(zlib.crc32, record.members.values()))
                try:
                    label = raw_label(record) or own_label
                    yield Item(name, file, start, end - start, label, text_of(record), stamp)
                except Unreadable as error:
                    yield Item(name, problem=str(error))


def _decode_sample(data: bytes) -> Image.Image | np.ndarray:
    x = payload_of(next(read_records(BytesIO(data + END), "the source")))
    return images.from_array(x) if isinstance(x, np.ndarray) and images.is_picture(x) else x
