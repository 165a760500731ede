"""Samples from WebDataset shards."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby, islice
from typing import Literal

import numpy as np
from PIL import Image
from tensordict import TensorDict

import cafm
from cafm.core.contracts.data import Batches, Cursor, DataInfo, Field, LatentForm, Latents
from cafm.data import images
from cafm.data.access import use_index
from cafm.data.batches import CorruptionCounter, Feed, collate
from cafm.data.buckets import Size, bucket_sizes, nearest
from cafm.data.digest import content_digest, stream_identities
from cafm.data.fields import Request, for_bucket, packed_field, parse_requests
from cafm.data.index import Index, local_index
from cafm.data.indexed import IndexedBatches
from cafm.data.locate import BUILT_IN, Location, locate
from cafm.data.records import Record
from cafm.data.remote_index import RemoteIndex
from cafm.data.samples import (
    Decoder,
    Sample,
    describe_field,
    has_caption,
    payload_of,
    raw_label,
    unless_corrupt,
)
from cafm.data.storage.cache import ShardCache
from cafm.data.streams import StreamFeed, stream_records
from cafm.data.workers import default_workers
from cafm.utils.errors import Unreadable, UsageError, require
from cafm.utils.urls import shown

PROBED = 32  # shards without a manifest are judged by this many of their first samples


@cafm.register("source")
class Shards:
    """WebDataset shards: every sample once per epoch, in an order fixed by the seed.

    path: a folder, file, glob, brace pattern or address such as s3://…; "digits" and "digits-test" are built in.
    size: the side that the run expects. Packed shards must have it; others are cropped to it.
    classes: their number, where no manifest states it; 0 ignores labels.
    channels: 1 or 3, to convert the images.
    captions: whether batches have "text"; by default, if there are captions and no labels.
    max_corrupt: the share of corrupt samples beyond which the run stops.
    buckets: keep aspect ratios, at the area size². Packed shards keep them if they were packed so.
    fields: further members of each sample for the conditioner, such as ["mask", "depth:image"].
    latents: the form in which the arrays hold latents of the run's VAE, if another program computed them.
    stream: read each shard from start to end, not by index; by default, where an index is impossible or costly.
    cache_gb: the room on the local disk for copies of remote shards.
    """

    adjustable = ("workers", "max_corrupt", "cache_gb")
    locations = ("path",)

    def __init__(
        self,
        path: str | Sequence[str] | None = "digits",
        size: int | None = None,
        classes: int | None = None,
        workers: int | None = None,
        channels: Literal[1, 3] | None = None,
        captions: bool | None = None,
        max_corrupt: float = 0.01,
        buckets: bool = False,
        fields: Sequence[str] = (),
        latents: LatentForm | None = None,
        stream: bool | None = None,
        cache_gb: float = 0.0,
    ) -> None:
        require(size is None or size > 0, f"Shards.size must be positive, not {size}.")
        require(min(classes or 0, workers or 0) >= 0, "Shards.classes and Shards.workers cannot be negative.")
        require(0 <= max_corrupt <= 1, f"Shards.max_corrupt is a share from 0 to 1, not {max_corrupt}.")
        self.path, self.size, self.classes, self.channels = path, size, classes, channels
        self.workers = default_workers() if workers is None else workers
        self.captions, self.max_corrupt, self.buckets = captions, max_corrupt, buckets
        self.requests, self.latents = parse_requests(fields), latents
        require(not (latents and buckets), "Latents from another program cannot be sorted into buckets.")
        require(0 <= cache_gb < math.inf, f"Shards.cache_gb must be a size from 0 on, not {cache_gb}.")
        self.stream, self.cache = stream, ShardCache(round(cache_gb * 1e9)) if cache_gb else None
        self.name = shown(path) if isinstance(path, str) else "DATA"

    @cached_property
    def info(self) -> DataInfo:
        if self.path is None and self.size:
            return DataInfo((self.channels or 3, self.size, self.size), self.classes or 0)
        manifest, decoder = self._location.manifest, self._decoder
        counts = [shard.count or 0 for shard in self._location.shards]
        return DataInfo(
            shape=manifest.shape if manifest and manifest.codec else self._decoders[0].shape,
            classes=decoder.classes,
            class_names=tuple(manifest.class_names) if manifest and decoder.classes else (),
            count=len(self._index) if self._indexed else sum(counts) or None,
            codec=manifest.codec if manifest else None,
            conditioner=manifest.conditioner if manifest and decoder.features else None,
            buckets=tuple(self._sizes),
            digest=self._digest(),
            empty_classes=self._empty_classes(decoder.classes),
            floats=decoder.dtype != "uint8" and not (manifest and manifest.codec),
            arrays=manifest.arrays if manifest and not self.latents else None,
            latents=Latents(self.latents, self.size) if self.latents else None,
            fields={request.name: field for request, field in decoder.fields},
        )

    def batches(self, cursor: Cursor) -> Batches:
        corruption = CorruptionCounter(self.max_corrupt, self.info.count)
        began_as_stream = (
            self._location.remote and self.stream is None and any(cursor.saved) and not self._sizes
        )
        if began_as_stream or not self._indexed:
            shards = self._location.shards
            return StreamFeed(shards, self._decoder, cursor, self.workers, corruption, self.cache)
        dataset = IndexedBatches(self._index, self._decoders, self._bucket_of, cursor)
        return Feed(dataset.iterate(self.workers), corruption)

    def once(self, batch: int = 256) -> Iterator[TensorDict]:
        """Yield every sample once, in stored order within each bucket. Corrupt ones are counted and left out."""
        for _, samples in groupby(self._samples(), lambda sample: sample.x.shape):
            while chunk := list(islice(samples, batch)):
                yield collate(chunk).fields()

    def is_indexed(self) -> bool:
        return self._indexed

    def _digest(self) -> str:
        if self._indexed and not self._location.compressed:
            return content_digest(self._location, [shard.checksum for shard in self._index.shards])
        return content_digest(self._location, stream_identities(self._location.shards))

    def _empty_classes(self, classes: int) -> tuple[int, ...]:
        if manifest := self._location.manifest:
            return tuple(number for number, count in enumerate(manifest.class_counts[:classes]) if not count)
        return tuple(sorted(set(range(classes)) - self._index.labels)) if self._indexed else ()

    def _samples(self) -> Iterator[Sample]:
        corruption = CorruptionCounter(self.max_corrupt, self.info.count)
        pairs = ((self._decoder, record) for record in self._records(self.cache))
        if self._bucket_of is not None:
            numbers = self._bucket_of.argsort(kind="stable")
            records = zip(self._bucket_of[numbers], self._index.records(numbers), strict=True)
            pairs = ((self._decoders[bucket], record) for bucket, record in records)
        for decoder, record in pairs:
            try:
                yield decoder(record)
                corruption.add(1)
            except Unreadable as error:
                corruption.add(1, [(record.name, str(error))])
        corruption.report()

    def _records(self, cache: ShardCache | None = None) -> Iterator[Record]:
        if self._indexed:
            return iter(self._index)
        return chain.from_iterable(stream_records(shard, cache) for shard in self._location.shards)

    @cached_property
    def _location(self) -> Location:
        if self.path is None:
            raise UsageError("Set DATA to a folder of shards, which `cafm pack` makes.")
        return locate(self.path)

    @cached_property
    def _indexed(self) -> bool:
        if self.name in BUILT_IN:
            return not self.stream
        manifest = self._location.manifest
        buckets = bool(manifest.buckets) if manifest else self.buckets
        return use_index(self._location, self.name, self.stream, buckets)

    @cached_property
    def _index(self) -> Index:
        if self._location.remote:
            return RemoteIndex(self._location.shards, self.cache)
        return local_index(self._location.shards, in_memory=self.name in BUILT_IN)

    @cached_property
    def _sizes(self) -> list[Size]:
        """The heights and widths of the buckets, if there are any."""
        if manifest := self._location.manifest:
            sizes = [(height, width) for height, width in manifest.buckets]
        else:
            require(
                self.size or not self.buckets, "Shards.buckets needs Shards.size, which gives their area."
            )
            sizes = bucket_sizes(self.size) if self.size and self.buckets else []
        require(
            self._indexed or not sizes,
            f"Buckets need uncompressed shards that are read by index, but {self.name} is streamed. Copy it to a "
            "disk or a store with byte ranges, or stream square crops: pack without --buckets, or set "
            "Shards.buckets=False.",
        )
        return sizes

    @cached_property
    def _bucket_of(self) -> np.ndarray | None:
        """The bucket of each sample, if there are buckets."""
        if not self._sizes:
            return None
        heights, widths = self._index.sizes().T
        buckets = nearest(self._sizes, heights.clip(min=1), widths.clip(min=1))
        fullest = np.bincount(buckets[heights > 0], minlength=1).argmax()
        return np.where(heights > 0, buckets, fullest)  # an unreadable image is best replaced there

    @cached_property
    def _decoders(self) -> list[Decoder]:
        """One decoder for each bucket, or a single one."""
        first, manifest = self._decoder, self._location.manifest
        if not self._sizes:
            return [first]
        *leading, rows, columns = first.shape
        stride = 1
        if manifest and manifest.codec:  # the first sample's latents have the proportions of one bucket
            stride = self._sizes[int(nearest(self._sizes, rows, columns))][0] // rows
        return [
            replace(
                first,
                shape=(*leading, height // stride, width // stride),
                crop=True,
                bucketed=True,
                fields=[(r, for_bucket(field, self._sizes[0], (height, width))) for r, field in first.fields],
            )
            for height, width in self._sizes
        ]

    @cached_property
    def _decoder(self) -> Decoder:
        manifest = self._location.manifest
        records = list(islice(self._records(), PROBED))
        classes = self._count_classes(records)
        captioned = self._has_captions(records)
        require(captioned or not self.captions, f"{self.name} has no captions. Add them with `cafm pack`.")
        captions = captioned and not classes if self.captions is None else self.captions
        shape, dtype = self._stored_form(records)
        raw = bool(self.latents or (manifest and manifest.arrays))
        if raw:
            require(
                self.latents or not (self.size or self.channels),
                f"{self.name} holds arrays, not images, so Shards.size and Shards.channels must be None. "
                "If they are a VAE's latents, give their form as Shards.latents.",
            )
        elif manifest and self.size:
            require(
                len(set(manifest.shape[1:])) < 2,
                f"{self.name} holds oblong images, but the run's size is {self.size}. "
                f"Pack them again with --size {self.size}, or set Shards.size=None.",
            )
            require(
                manifest.shape[1:] == (self.size, self.size),
                f"{self.name} was packed at size {manifest.shape[-1]}, but the run's size is {self.size}. "
                f"Pack the images again with --size {self.size}, or set Shards.size={manifest.shape[-1]}.",
            )
        if dtype == "uint8" and len(shape) == 3:
            shape = (self.channels or shape[0], self.size or shape[1], self.size or shape[2])
        require(
            len(shape) in (1, 3) or raw or (manifest and manifest.codec),
            f"{self.name} holds arrays of shape {shape}. Latents need their manifest.json, or Shards.latents "
            "if another program computed them. Read other arrays with `cafm pack --raw`.",
        )
        features = bool(captions and manifest and manifest.conditioner)
        presumed = not (manifest or self._indexed or classes)
        return Decoder(
            shape,
            dtype,
            classes,
            captions,
            crop=bool(self.size),
            to_grey=self.channels == 1,
            features=features,
            presumed_unlabelled=presumed and self.classes is None and self._location.remote,
            presumed_uncaptioned=presumed and self.captions is None and not captioned,
            raw=raw,
            fields=[(request, self._field(request, records, shape, dtype)) for request in self.requests],
        )

    def _field(
        self, request: Request, records: Sequence[Record], shape: tuple[int, ...], dtype: str
    ) -> Field:
        """Take a field's kind, shape and type from the manifest, or else from the first samples."""
        if manifest := self._location.manifest:
            return packed_field(request, manifest.fields, self.name)
        target = (shape[1], shape[2]) if dtype == "uint8" and len(shape) == 3 else None
        return describe_field(request, records, target, self.name)

    def _has_captions(self, records: Sequence[Record]) -> bool:
        if manifest := self._location.manifest:
            return manifest.captions
        return self._index.captioned if self._indexed else any(map(has_caption, records))

    def _count_classes(self, records: Sequence[Record]) -> int:
        if self._location.manifest and self.classes != 0:
            return len(self._location.manifest.class_names)
        if self.classes is not None:
            return self.classes
        labelled = any(unless_corrupt(raw_label, record) is not None for record in records)
        if self._location.remote and not self._indexed:
            require(
                not labelled,
                f"{self.name} has labels, but no manifest says how many classes there are. "
                "Set Shards.classes to their number, or to 0 to ignore them.",
            )
            return 0
        require(
            self._index.labels or not labelled,
            f"The labels in {self.name} are not class numbers. Have `cafm pack` number them, "
            "or set Shards.classes=0 to ignore them.",
        )
        return max(self._index.labels, default=-1) + 1

    def _stored_form(self, records: Sequence[Record]) -> tuple[tuple[int, ...], str]:
        """Find the shape and type of the first readable sample, in colour if any of the others is."""
        manifest = self._location.manifest
        if manifest and manifest.arrays:
            return manifest.shape, manifest.arrays.dtype
        forms, reason = [], ""
        for record in records:
            try:
                x = payload_of(record)
            except Unreadable as error:
                reason = f"{record.name}: {error}"
                continue
            if self.latents:
                require(
                    isinstance(x, np.ndarray) and x.dtype.kind == "f" and not (manifest and manifest.codec),
                    f"Shards.latents is for arrays of floats from another program, unlike {self.name}.",
                )
                return np.asarray(x).shape, "float32"
            x = images.from_array(x) if isinstance(x, np.ndarray) and images.is_picture(x) else x
            x = images.to_array(x, len(x.getbands())) if isinstance(x, Image.Image) else x
            forms.append((x.shape, x.dtype.name))
            if manifest or x.shape[:1] != (1,):
                return forms[-1]
        require(forms, f"None of the first samples in {self.name} can be read. {reason}.")
        return forms[0]
