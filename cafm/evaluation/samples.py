"""Sets of samples that can be scored: a model's, and a source's."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cafm.contracts.data import Cursor, Source
from cafm.data.locate import locate
from cafm.errors import require
from cafm.evaluation.cache import digest, digest_of_files
from cafm.model import Model
from cafm.registry import find
from cafm.sampling.protocols import written
from cafm.sampling.share import Share


class Part(NamedTuple):
    x: Tensor  # uint8 images (B, C, H, W), or floats
    labels: Tensor | None = None


class Samples(ABC):
    name: str
    count: int
    shape: tuple[int, ...]
    batch: int = 256
    protocol: dict[str, Any] | None = None  # how they were drawn, where that is known
    seed: int | None = None

    @property
    def dtype(self) -> torch.dtype:
        return next(self.read(Share(1, 1))).x.dtype

    @abstractmethod
    def read(self, share: Share) -> Iterator[Part]:
        """One part for each of the share's spans. For an empty span any sample will do, but not none."""

    def files(self) -> list[Path]:
        """Where the content lies. Without files, nothing is cached."""
        return []

    def digest(self) -> str:
        return digest(digest_of_files(self.files()), self.shape, self.count)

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
        self.name, self.protocol, self.broken = "the model", model.protocol(), 0

    def read(self, share: Share) -> Iterator[Part]:
        model = self.model
        conditions = model.sampling.conditions(model.conditioner, self.count, self.seed)
        for span in share.spans():
            indices = span or range(1)  # a sharded model needs every rank in every call
            asked = conditions[indices.start : indices.stop]
            x = model.sample_batch(asked, indices, self.seed)
            sound = x.abs() < 1e15  # the squares of larger values overflow
            self.broken += int((~sound[: len(span)]).flatten(1).any(1).sum())
            labels = torch.tensor(asked) if model.conditioner.classes else None
            yield Part(model.sampling.to_bytes(x) if self.as_bytes else x.float().where(sound, 0), labels)


class Sourced(Samples):
    """One epoch of a source in a fixed order, or `endless` samples of one that has no epochs."""

    def __init__(self, source: Source, endless: int) -> None:
        self.local_files = _shard_files(source)
        self.source, self.name = source, str(getattr(source, "path", None) or written(source))
        self.shape, self.count = tuple(source.info.shape), source.info.count or endless
        require(
            source.info.codec is None,
            f"{self.name} holds latents, but scores need images. Name the image folder, or shards of images.",
        )

    def read(self, share: Share) -> Iterator[Part]:
        cursor = Cursor(seed=0, batch=share.batch * share.ranks, rank=share.rank, ranks=share.ranks)
        with closing(self.source.batches(cursor)) as batches:
            for span in share.spans():
                fields = next(batches)[: len(span) or 1]
                yield Part(fields["x"], fields.get("label", None))

    def files(self) -> list[Path]:
        return self.local_files

    def digest(self) -> str:
        return super().digest() if self.files() else digest(written(self.source), self.count)


def _shard_files(source: Any) -> list[Path]:
    if not isinstance(source, find("Shards").cls):
        return []
    require(source.path is not None, "Set Evaluation.reference, or DATA, to the real samples.")  # type: ignore[attr-defined]
    paths = [Path(shard.name) for shard in locate(source.path).shards]  # type: ignore[attr-defined]
    require(all(map(Path.is_file, paths)), f"Scores need local shards, not {paths[0]}. Download them first.")
    return paths
