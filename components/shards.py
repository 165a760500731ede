"""Samples from WebDataset shards."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image
from tensordict import TensorDict

import cafm
from cafm.contracts.data import Batches, Cursor, DataInfo
from cafm.data import images
from cafm.data.batches import Delivery, Tally
from cafm.data.images import Unreadable
from cafm.data.index import Index
from cafm.data.indexed import indexed_batches
from cafm.data.locate import Location, locate
from cafm.data.samples import Decoder, Sample, collate, payload_of, text_of
from cafm.data.tars import decompressor
from cafm.data.workers import default_workers
from cafm.errors import UsageError, require


@cafm.register("source")
class Shards:
    """WebDataset shards: every sample once per epoch, in an order fixed by the seed."""

    adjustable = ("workers", "max_corrupt")

    def __init__(
        self,
        path: str | None = "digits",
        size: int | None = None,
        classes: int | None = None,
        workers: int | None = None,
        channels: int | None = None,
        captions: bool | None = None,
        max_corrupt: float = 0.01,
    ) -> None:
        self.path, self.size, self.classes, self.channels = path, size, classes, channels
        self.workers = default_workers() if workers is None else workers
        self.captions, self.max_corrupt = captions, max_corrupt

    @cached_property
    def info(self) -> DataInfo:
        if self.path is None:
            require(self.size, "Set DATA to a folder of shards, which `cafm pack` makes.")
            return DataInfo((self.channels or 3, self.size or 0, self.size or 0), self.classes or 0)
        manifest, decoder = self._location.manifest, self._decoder
        names = tuple(manifest.class_names) if manifest and decoder.classes else ()
        return DataInfo(decoder.shape, decoder.classes, names, len(self._index))

    def batches(self, cursor: Cursor) -> Batches:
        tally = Tally(self.max_corrupt, self.info.count)
        return indexed_batches(self._index, self._decoder, cursor, self.workers, tally)

    def once(self, batch: int = 256) -> Iterator[TensorDict]:
        """Every sample once, in stored order. Corrupt samples are counted and left out."""
        samples = self._samples()
        while chunk := list(islice(samples, batch)):
            yield Delivery.of(collate(chunk)).fields()

    def _samples(self) -> Iterator[Sample]:
        tally = Tally(self.max_corrupt, self.info.count)
        for record in self._index:
            try:
                yield self._decoder(record)
                tally.add(1, ())
            except Unreadable as error:
                tally.add(1, [(record.name, str(error))])
        tally.report()

    @cached_property
    def _location(self) -> Location:
        if self.path is None:
            raise UsageError("Set DATA to a folder of shards, which `cafm pack` makes.")
        return locate(self.path)

    @cached_property
    def _index(self) -> Index:
        shards = self._location.shards
        contents = [open_(Path(s.name)).read() for s in shards if (open_ := decompressor(s.name))]
        return Index(shards, contents)

    @cached_property
    def _decoder(self) -> Decoder:
        manifest = self._location.manifest
        classes = len(manifest.class_names) if manifest else self.classes or self._index.classes
        x: Image.Image | np.ndarray | None = None
        for record in self._index:
            with suppress(Unreadable):
                x = payload_of(record)
                break
        require(x is not None, f"{self.path} holds no readable sample.")
        x = images.to_array(x, self.channels or 3) if isinstance(x, Image.Image) else np.asarray(x)
        shape = (len(x), self.size, self.size) if self.size else x.shape
        captions = not classes and text_of(record) is not None if self.captions is None else self.captions
        return Decoder(shape, x.dtype.name, classes, captions, bool(self.size), True)
