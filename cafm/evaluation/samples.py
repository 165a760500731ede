"""Sets of samples that can be scored: a model's, and a source's."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from itertools import islice
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cafm.core.contracts.data import AnyCondition, ArrayInfo, Cursor, ShardSource, Source
from cafm.core.contracts.options import ConditionerOptions, SourceOptions
from cafm.core.registry import written
from cafm.evaluation.cache import digest, digest_of_files
from cafm.evaluation.identity import protocol_of
from cafm.models.conditions import without_fields
from cafm.models.model import Model
from cafm.parallel.share import Share
from cafm.utils.errors import require
from cafm.utils.urls import shown


class SampleBatch(NamedTuple):
    """Some samples, with their labels if they have any."""

    x: Tensor  # uint8 images (B, C, H, W), or floats
    labels: Tensor | None = None


class Samples(ABC):
    """A finite set of samples, which the ranks can read in shares."""

    name: str
    count: int
    shape: tuple[int, ...]
    batch: int = 256
    files: Sequence[Path] = ()  # that hold them, if any do
    protocol: dict[str, Any] | None = None  # how they were drawn, where that is known
    seed: int | None = None
    labels: Tensor | None = None  # where they are all in memory
    class_names: Sequence[str] = ()  # of the labels, where they are known
    statistics: Mapping[str, Tensor] = MappingProxyType({})  # means and covariances that their file holds
    arrays: ArrayInfo | None = None  # set if they are known to be numbers in their own units

    @cached_property
    def labelled(self) -> bool:
        """Whether the batches have labels. A subclass that keeps none in memory sets this itself."""
        return self.labels is not None

    @cached_property
    def cacheable(self) -> bool:
        """Whether `digest` changes with the samples, so that their features may be cached under it."""
        return bool(self.files)

    @property
    def dtype(self) -> torch.dtype:
        """The type of the samples, found by reading one."""
        return next(self.read(Share(1, 1))).x.dtype

    @property
    def coloured(self) -> bool:
        """Whether the first images are truly in colour, and not grey saved as RGB."""
        x = next(self.read(Share(self.count, self.batch))).x
        return bool((x != x[:, :1]).any())

    @abstractmethod
    def read(self, share: Share) -> Iterator[SampleBatch]:
        """Yield a batch for each of the share's spans. For an empty span, yield any one sample."""

    def digest(self) -> str:
        """Compute a digest that identifies the samples."""
        return digest(digest_of_files(self.files), self.shape, self.count)

    def describe(self, rows: int) -> dict[str, Any]:
        """Describe the samples as scores record a reference, of which they use at most `rows` features."""
        count = self.count
        return {"name": self.name, "count": count or None, "rows": min(count, rows), "digest": self.digest()}

    def subset(self, count: int, reduce: Callable[[Tensor], Tensor]) -> SampleBatch:
        """Load about `count` evenly spread samples, passed through `reduce`. Every rank gets the same."""
        stride, batch = math.ceil(self.count / count), min(self.count, self.batch)
        batches = islice(self.read(Share(self.count, batch)), 0, None, math.ceil(stride / batch))
        parts = [SampleBatch(reduce(x[::stride]), None if y is None else y[::stride]) for x, y in batches]
        labels = [part.labels for part in parts if part.labels is not None]
        return SampleBatch(torch.cat([part.x for part in parts]), torch.cat(labels) if labels else None)

    def _batch(self, x: Tensor, rows: range) -> SampleBatch:
        """The samples `x` with the labels of their rows."""
        labels = None if self.labels is None else self.labels[rows.start : rows.stop]
        return SampleBatch(x.contiguous(), labels)


class GeneratedSamples(Samples):
    """A model's samples, drawn as they are read. It counts non-finite ones, which 8 bits would hide."""

    def __init__(
        self,
        model: Model,
        count: int,
        seed: int,
        batch: int | None,
        as_bytes: bool,
        conditions: Sequence[AnyCondition] | None = None,
    ) -> None:
        self.conditions, self.arrays = conditions, model.arrays
        self.model, self.count, self.batch, self.as_bytes = model, count, batch or model.batch, as_bytes
        self.seed: int = seed
        self.name, self.protocol, self.non_finite = "the model", protocol_of(model), 0
        self.class_names = ConditionerOptions(model.conditioner).class_names
        self.labelled = bool(model.conditioner.classes)

    def read(self, share: Share) -> Iterator[SampleBatch]:
        """Draw the share's samples, as 8-bit images if `as_bytes`."""
        model = self.model
        conditions = self.conditions or model.sampling.conditions(
            model.conditioner, self.count, self.seed, self.arrays
        )
        unit = max(1, *map(abs, self.arrays.mean + self.arrays.std)) if self.arrays else 1
        for span in share.spans():
            indices = span or range(1)  # a sharded model needs every rank in every call
            asked = conditions[indices.start : indices.stop]
            x = model.sample_batch(asked, indices, self.seed)
            finite = x.abs() / unit < 1e15  # the squares of larger values overflow
            self.non_finite += int((~finite[: len(span)]).flatten(1).any(1).sum())
            labels = torch.tensor(list(map(without_fields, asked))) if self.labelled else None
            floats = (x if self.arrays else x.float()).where(finite, 0)
            yield SampleBatch(model.sampling.to_bytes(x) if self.as_bytes else floats, labels)


class SourceSamples(Samples):
    """One epoch of a source in a fixed order, or `endless` samples of one that has no epochs."""

    def __init__(self, source: Source, endless: int, files: Sequence[Path] = ()) -> None:
        self.source, self.files, self.class_names = source, files, source.info.class_names
        self.name = shown(SourceOptions(source).name or written(source))
        self.shape, self.count = tuple(source.info.shape), source.info.count or endless
        self.labelled, self.arrays = bool(source.info.classes), source.info.arrays
        require(
            source.info.codec is None and source.info.latents is None,
            f"{self.name} holds latents, but scores need images. Name the image folder, or shards of images.",
        )
        require(
            not source.info.buckets,
            f"{self.name} holds images of several shapes. Name the image folder, or pack without --buckets.",
        )

    def read(self, share: Share) -> Iterator[SampleBatch]:
        """Read the share's samples from the source's first epoch."""
        cursor = Cursor(seed=0, batch=share.batch * share.ranks, rank=share.rank, ranks=share.ranks)
        with closing(self.source.batches(cursor)) as batches:
            for span in share.spans():
                fields = next(batches)[: len(span) or 1]
                yield SampleBatch(fields["x"], fields.get("label", None))

    def digest(self) -> str:
        """Compute a digest of the source's files, or else of its settings or its samples."""
        if self.files:
            return super().digest()
        if type(self.source).__module__.startswith("cafm."):  # its settings decide its samples
            return digest(written(self.source), self.count)
        return self._content_digest

    @cached_property
    def _content_digest(self) -> str:
        """Of every sample, since a user's source may read files that its settings only name."""
        return digest(*(digest(*part) for part in self.read(Share(self.count, self.batch))))


class RemoteSamples(SourceSamples):
    """Remote shards that are read by index, as local ones are."""

    def __init__(self, shards: ShardSource) -> None:
        super().__init__(shards, 0)
        self.cacheable = True

    def digest(self) -> str:
        """Compute a digest of the shards' checksums, so that cached features need no download."""
        return digest(self.source.info.digest, self.shape, self.count, self.labelled)


class StreamedSamples(SourceSamples):
    """Shards that are streamed. Every rank reads all and keeps its share."""

    def __init__(self, shards: ShardSource) -> None:
        super().__init__(shards, 0)
        self.once, self.count, self.content, self.cacheable = shards.once, 0, "", True
        for fields in self.once():
            self.count += len(fields)
            self.content = digest(self.content, fields["x"], fields.get("label", None))

    def read(self, share: Share) -> Iterator[SampleBatch]:
        """Read all shards, and yield this rank's part of each batch."""
        batches = self.once(share.batch * share.ranks)
        for span in share.spans():
            start = share.rank * share.batch if span else 0
            fields = next(batches)[start : start + (len(span) or 1)]
            yield SampleBatch(fields["x"], fields.get("label", None))

    def digest(self) -> str:
        """Return the digest of the samples, which were all read on opening."""
        return self.content
