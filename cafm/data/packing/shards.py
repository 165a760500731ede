"""Other shards as the source of a pack."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from cafm.core.contracts.data import ArrayInfo
from cafm.data import images
from cafm.data.fields import Request, blaming
from cafm.data.locate import Location, file_name, locate
from cafm.data.manifest import Shard
from cafm.data.npy import read_array
from cafm.data.packing.fields import FieldFinder
from cafm.data.packing.items import Item, ItemSource, Part, dated_digest
from cafm.data.packing.options import Options
from cafm.data.packing.raw import decode_array
from cafm.data.ranges import Scaling
from cafm.data.records import ANNOTATIONS, PAYLOADS, Record, gathered_records, is_usable, usable
from cafm.data.samples import captions_of, check_regular, field_of, further_file, payload_file, raw_label
from cafm.data.streams import stream_files, stream_records
from cafm.data.tars import BLOCK, Member
from cafm.utils.errors import Unreadable, UsageError, require
from cafm.utils.imagenet import imagenet_synsets
from cafm.utils.urls import shown


def open_shards(source: str, scratch: Path, options: Options, finder: FieldFinder) -> ItemSource:
    """Open shards in any form that DATA takes. Packed images keep their values unless a range is given."""
    location = locate(source)
    manifest = location.manifest
    if manifest and manifest.codec:
        raise UsageError(
            f"{shown(source)} holds latents, which cannot be packed again. Start from the images."
        )
    require(not finder.places, "The fields of shards lie in the shards. Name them without =PATH.")
    packed = manifest.fields if manifest else {}
    finder.requests = [
        request._replace(kind=packed[request.name]["kind"]) if request.name in packed else request
        for request in finder.requests
    ]
    arrays = manifest.arrays if manifest else None
    if options.raw or (manifest and len(manifest.shape) == 1):
        arrays = arrays or ArrayInfo()
    skipped: list[str] = []
    return ItemSource(
        _items(location, scratch / "images", skipped, finder),
        decode_array if arrays else _decode_payload,
        shape=manifest.shape if manifest and not manifest.buckets else None,
        class_names=manifest.class_names if manifest else (),
        scaling=Scaling() if manifest and not options.range else None,
        skipped=skipped,
        arrays=arrays,
        dated_checksum=partial(_dated_checksum, location),
    )


def _items(location: Location, copy: Path, skipped: list[str], finder: FieldFinder) -> Iterator[Item]:
    """Yield the items of all shards. Images that cannot be reached by their offset are copied to `copy`."""
    seekable = location.seekable
    with copy.open("wb") as copied:
        for number, shard in enumerate(location.shards):
            files = list(_without_payloads(shard, None if seekable else copied))
            records = list(gathered_records(usable(files, shown(shard.name)), shown(shard.name)))
            shard.check_count(len(records))
            name, used = file_name(shard.name), set()
            for record in records:
                if record.schema.payloads:
                    yield from _items_of(record, name, number, shard.name if seekable else str(copy), finder)
                    with suppress(Unreadable):
                        used |= {
                            f.start for request in finder.requests if (f := further_file(record, request))
                        }
                    annotations = [file for field, file in record.files.items() if field in ANNOTATIONS]
                    used |= {file.start for file in [payload_file(record), *annotations]}
            skipped += [f"{name}: {f.name}: {_why_unused(f)}" for f in files if f.start not in used]


def _without_payloads(shard: Shard, copy: IO[bytes] | None) -> Iterator[Member]:
    """Yield a shard's files, with content only for labels and captions. Offsets then refer to any `copy`."""
    for file in stream_files(shard):
        if copy and file.extension in PAYLOADS:
            file.offset = copy.tell()
            copy.write(file.data)
        if file.extension in PAYLOADS or not is_usable(file):
            file.data = b""
        yield file


def _items_of(
    record: Record, shard_name: str, shard_number: int, path: str, finder: FieldFinder
) -> Iterator[Item]:
    """Yield one item for each of the sample's captions."""
    name = f"{shard_name}: {record.key} ({shard_number}:{min(file.start for file in record.files.values())})"
    synset = shard_name.partition(".")[0]  # ImageNet is distributed as one tar per class
    try:
        check_regular(record)
        label = raw_label(record) or (synset if synset in imagenet_synsets() else None)
        captions: Sequence[str | None] = captions_of(record) or [None]
        parts = [_part(record, request, path, finder) for request in finder.requests]
    except Unreadable as error:
        yield Item(name, problem=str(error))
        return
    file = payload_file(record)
    for count, text in enumerate(captions, 1):
        unique = name if count == 1 else f"{name} ({count})"
        yield Item(unique, path, file.offset, file.size, label, text, extension=file.extension, fields=parts)


def _dated_checksum(location: Location) -> str:
    """Compute the checksum by which a manifest of version 1 knows these shards.

    Its items were whole samples, with the sum of their files' CRCs for a date. Those of a streamed shard lay in
    a tar of their images alone.
    """
    total, copied, seekable = 0, 0, location.seekable
    for number, shard in enumerate(location.shards):
        for record in stream_records(shard):
            item, *_ = _items_of(record, file_name(shard.name), number, "", FieldFinder((), Path()))
            files = {field: file for field, file in record.files.items() if "." not in field}
            start, size = min(file.start for file in record.files.values()), record.size
            if not seekable:
                payloads = [file for field, file in files.items() if field in PAYLOADS]
                start, size = copied, sum(BLOCK + file.end - file.offset for file in payloads)
                copied += size
            if not item.problem:
                item = item._replace(
                    start=start, size=size, stamp=sum(zlib.crc32(f.data) for f in files.values())
                )
            total ^= dated_digest(item)
    return f"{total:032x}"


def _part(record: Record, request: Request, path: str, finder: FieldFinder) -> Part:
    with blaming(request):
        file = further_file(record, request)
        if file and file.extension in PAYLOADS:
            return path, file.offset, file.size
        return finder.inline(field_of(record, request).array)


def _why_unused(file: Member) -> str:
    if not is_usable(file):
        return "it is hidden, or no image, label or caption in a supported format"
    if file.extension in PAYLOADS:
        return "its sample has another image"
    return "it is no image's label or caption"


def _decode_payload(data: bytes, scaling: Scaling) -> Image.Image | np.ndarray:
    if not data.startswith(np.lib.format.MAGIC_PREFIX):
        return images.decode_image(data, scaling)
    x = read_array(data)
    return images.from_array(scaling.apply(x)) if images.is_picture(x) else x
