"""Sets of samples that can be scored: a model's, and a source's."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cafm.core.contracts.data import Cursor, Source
from cafm.core.contracts.options import ConditionerOptions, SourceOptions
from cafm.core.registry import written
from cafm.evaluation.cache import digest, digest_of_files
from cafm.evaluation.identity import protocol_of
from cafm.models.model import Model
from cafm.parallel.share import Share
from cafm.utils.errors import require
from cafm.utils.urls import shown


class Part(NamedTuple):
    x: Tensor  # uint8 images (B, C, H, W), or floats
    labels: Tensor | None = None


class Samples(ABC):
    name: str
    count: int
    shape: tuple[int, ...]
    batch: int = 256
    files: Sequence[Path] = ()  # where the content lies
    protocol: dict[str, Any] | None = None  # how they were drawn, where that is known
    seed: int | None = None
    labels: Tensor | None = None  # where they are all in memory
    class_names: Sequence[str] = ()  # of the labels, where they are known
    statistics: Mapping[str, Tensor] = MappingProxyType({})  # moments that a file holds ready

    @property
    def labelled(self) -> bool:
        return self.labels is not None

    @property
    def dtype(self) -> torch.dtype:
        return next(self.read(Share(1, 1))).x.dtype

    @property
    def coloured(self) -> bool:
        """Whether the first images are truly in colour, and not grey saved as RGB."""
        x = next(self.read(Share(self.count, self.batch))).x
        return bool((x != x[:, :1]).any())

    @abstractmethod
    def read(self, share: Share) -> Iterator[Part]:
        """One part for each of the share's spans. For an empty span any sample will do, but not none."""

    @property
    def known_by_content(self) -> bool:
        """Whether `digest` changes with the samples, so that their features may be cached under it."""
        return bool(self.files)

    def digest(self) -> str:
        return digest(digest_of_files(self.files), self.shape, self.count)

    def subset(self, count: int, reduce: Callable[[Tensor], Tensor]) -> Part:
        """About `count` evenly spread samples in memory, after `reduce`. Every rank gets the same."""
        stride = math.ceil(self.count / count)
        everything = self.read(Share(self.count, min(self.count, self.batch)))
        parts = [Part(reduce(x[::stride]), None if y is None else y[::stride]) for x, y in everything]
        labels = [part.labels for part in parts if part.labels is not None]
        return Part(torch.cat([part.x for part in parts]), torch.cat(labels) if labels else None)


class Generated(Samples):
    """Drawn on demand. Samples that are not finite are counted, since 8 bits would hide them."""

    def __init__(self, model: Model, count: int, seed: int, batch: int | None, as_bytes: bool) -> None:
        self.model, self.count, self.batch, self.as_bytes = model, count, batch or model.batch, as_bytes
        self.seed: int = seed
        self.name, self.protocol, self.broken = "the model", protocol_of(model), 0
        self.class_names = ConditionerOptions(model.conditioner).class_names

    @property
    def labelled(self) -> bool:
        return bool(self.model.conditioner.classes)

    def read(self, share: Share) -> Iterator[Part]:
        model = self.model
        conditions = model.sampling.conditions(model.conditioner, self.count, self.seed)
        for span in share.spans():
            indices = span or range(1)  # a sharded model needs every rank in every call
            asked = conditions[indices.start : indices.stop]
            x = model.sample_batch(asked, indices, self.seed)
            sound = x.abs() < 1e15  # the squares of larger values overflow
            self.broken += int((~sound[: len(span)]).flatten(1).any(1).sum())
            labels = torch.tensor(asked) if self.labelled else None
            yield Part(model.sampling.to_bytes(x) if self.as_bytes else x.float().where(sound, 0), labels)


class Sourced(Samples):
    """One epoch of a source in a fixed order, or `endless` samples of one that has no epochs."""

    def __init__(self, source: Source, endless: int, files: Sequence[Path] = ()) -> None:
        self.source, self.files, self.class_names = source, files, source.info.class_names
        self.name = shown(SourceOptions(source).name or written(source))
        self.shape, self.count = tuple(source.info.shape), source.info.count or endless
        require(
            source.info.codec is None,
            f"{self.name} holds latents, but scores need images. Name the image folder, or shards of images.",
        )
        require(
            not source.info.buckets,
            f"{self.name} holds images of several shapes. Name the image folder, or pack without --buckets.",
        )

    @property
    def labelled(self) -> bool:
        return bool(self.source.info.classes)

    def read(self, share: Share) -> Iterator[Part]:
        cursor = Cursor(seed=0, batch=share.batch * share.ranks, rank=share.rank, ranks=share.ranks)
        with closing(self.source.batches(cursor)) as batches:
            for span in share.spans():
                fields = next(batches)[: len(span) or 1]
                yield Part(fields["x"], fields.get("label", None))

    def digest(self) -> str:
        if self.files:
            return super().digest()
        if type(self.source).__module__.startswith("cafm."):  # its settings decide its samples
            return digest(written(self.source), self.count)
        return self._content

    @cached_property
    def _content(self) -> str:
        """A user's source may read files that its settings only name."""
        return digest(*(digest(*part) for part in self.read(Share(self.count, self.batch))))


class Streamed(Sourced):
    """Remote or compressed shards. They cannot be indexed, so every rank reads all and keeps its share."""

    def __init__(self, shards: Any) -> None:
        super().__init__(shards, 0)
        self.once, self.count, self.content = shards.once, 0, ""
        for fields in self.once():
            self.count += len(fields)
            self.content = digest(self.content, fields["x"], fields.get("label", None))

    def read(self, share: Share) -> Iterator[Part]:
        batches = self.once(share.batch * share.ranks)
        for span in share.spans():
            start = share.rank * share.batch if span else 0
            fields = next(batches)[start : start + (len(span) or 1)]
            yield Part(fields["x"], fields.get("label", None))

    def digest(self) -> str:
        return self.content

    @property
    def known_by_content(self) -> bool:
        return True
