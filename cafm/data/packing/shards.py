"""Other shards as the source of a pack."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from cafm.data import images
from cafm.data.images import Unreadable
from cafm.data.index import check_count
from cafm.data.locate import Location, file_name, locate
from cafm.data.manifest import Shard
from cafm.data.packing.items import Collection, Item
from cafm.data.ranges import Scaling
from cafm.data.records import PAYLOADS, Record, gathered_records, is_usable, usable
from cafm.data.samples import captions_of, check_regular, payload_field, raw_label, read_array
from cafm.data.streams import stream_files
from cafm.data.tars import BLOCK, Member
from cafm.utils.errors import UsageError
from cafm.utils.imagenet import imagenet_synsets
from cafm.utils.urls import shown


def shard_collection(source: str, scratch: Path, own_range: bool) -> Collection:
    """With `own_range`, the images of packed shards keep their values."""
    location = locate(source)
    manifest = location.manifest
    if manifest and manifest.codec:
        raise UsageError(
            f"{shown(source)} holds latents, which cannot be packed again. Start from the images."
        )
    skipped: list[str] = []
    return Collection(
        _items(location, scratch / "images", skipped),
        _decode_payload,
        shape=manifest.shape if manifest and not manifest.buckets else None,
        class_names=manifest.class_names if manifest else (),
        scaling=Scaling() if manifest and own_range else None,
        skipped=skipped,
    )


def _items(location: Location, copy: Path, skipped: list[str]) -> Iterator[Item]:
    """Images that cannot be reached by their offset are copied to a local file."""
    seekable = location.seekable
    with copy.open("wb") as copied:
        for number, shard in enumerate(location.shards):
            name = file_name(shard.name)
            files = list(_without_payloads(shard, None if seekable else copied))
            records = list(gathered_records(usable(files, shown(shard.name)), shown(shard.name)))
            check_count(shard, len(records))
            used = set()
            for record in records:
                if payloads := sorted(PAYLOADS & record.files.keys()):
                    start = min(file.start for file in record.files.values())
                    item = Item(
                        f"{name}: {record.key} ({number}:{start})", shard.name if seekable else str(copy)
                    )
                    yield from _items_of(record, item, name)
                    spare = {record.files[field].start for field in payloads} - {_payload(record).start}
                    used |= {file.start for file in record.files.values()} - spare
            skipped += [
                f"{name}: {file.name}: {_why_unused(file)}" for file in files if file.start not in used
            ]


def _without_payloads(shard: Shard, copy: IO[bytes] | None) -> Iterator[Member]:
    """The shard's files, with content only for labels and captions. A copied image's `offset` is in the copy."""
    for file in stream_files(shard):
        is_payload = file.extension in PAYLOADS
        if copy and is_payload:
            copy.writelines([file.data, bytes(-file.size % BLOCK)])
            file = file._replace(end=copy.tell())
        yield file if is_usable(file) and not is_payload else file._replace(data=b"")


def _items_of(record: Record, item: Item, shard_name: str) -> list[Item]:
    """One for each of the sample's captions."""
    synset = shard_name.partition(".")[0]  # ImageNet is distributed as one tar per class
    try:
        check_regular(record)
        label = raw_label(record) or (synset if synset in imagenet_synsets() else None)
        captions = captions_of(record)
    except Unreadable as error:
        return [Item(item.name, problem=str(error))]
    file, first = _payload(record), captions[0] if captions else None
    item = item._replace(start=file.offset, size=file.size, label=label, text=first, extension=file.extension)
    return [
        item,
        *(item._replace(name=f"{item.name} ({n})", text=text) for n, text in enumerate(captions[1:], 2)),
    ]


def _payload(record: Record) -> Member:
    return record.files[payload_field(record)]


def _why_unused(file: Member) -> str:
    if not is_usable(file):
        return "it is hidden, or no image, label or caption in a supported format"
    return (
        "its sample has another image" if file.extension in PAYLOADS else "it is no image's label or caption"
    )


def _decode_payload(data: bytes, scaling: Scaling) -> Image.Image | np.ndarray:
    if not data.startswith(np.lib.format.MAGIC_PREFIX):
        return images.decode_image(data, scaling)
    x = read_array(data)
    return images.from_array(images.scaled(x, scaling)) if images.is_picture(x) else x
