"""Samples from WebDataset shards."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby, islice
from typing import Literal

import numpy as np
from tensordict import TensorDict

import cafm
from cafm.core.contracts.data import Batches, Cursor, DataInfo, LatentForm, Latents
from cafm.data.access import use_index
from cafm.data.batches import CorruptionCounter, Feed, collate
from cafm.data.buckets import Size, bucket_sizes, nearest
from cafm.data.digest import content_digest, stream_identities
from cafm.data.fields import for_bucket, parse_requests
from cafm.data.index import Index
from cafm.data.indexed import IndexedBatches
from cafm.data.local_index import local_index
from cafm.data.locate import BUILT_IN, Location, locate
from cafm.data.probe import Probe, Wishes
from cafm.data.records import Record
from cafm.data.remote_index import RemoteIndex
from cafm.data.samples import (
    Decoder,
    Sample,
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
        return local_index(self._location.shards, self.workers, in_memory=self.name in BUILT_IN)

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
        wishes = Wishes(self.size, self.channels, self.classes, self.captions, self.latents, self.requests)
        records = list(islice(self._records(), PROBED))
        return Probe(self.name, self._location, records, wishes, self._indexed, lambda: self._index).decoder()
