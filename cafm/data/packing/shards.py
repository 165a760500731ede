"""Other shards as the source of a pack."""

import zlib
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from cafm.data import images
from cafm.data.images import Unreadable
from cafm.data.locate import Location, locate
from cafm.data.packing.items import Collection, Item
from cafm.data.remote import shown
from cafm.data.samples import payload_of, raw_label, text_of
from cafm.data.streams import stream_records
from cafm.data.tars import END, NOTES, read_records, write_record
from cafm.errors import UsageError
from cafm.imagenet import imagenet_synsets


def shard_collection(source: str, scratch: Path) -> Collection:
    location = locate(source)
    manifest = location.manifest
    if manifest and manifest.codec:
        raise UsageError(f"{source} holds latents, which cannot be packed again. Start from the images.")
    return Collection(
        _items(location, scratch / "samples.tar"),
        _decode_sample,
        shape=manifest.shape if manifest else None,
        class_names=manifest.class_names if manifest else (),
    )


def _items(location: Location, copy: Path) -> Iterator[Item]:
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
