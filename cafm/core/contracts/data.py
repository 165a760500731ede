"""Where samples come from, and how they become a network's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from tensordict import TensorDict
from torch import Tensor

Condition = int | str | None  # as a user gives it: a class number, a class name or prompt, or none


@dataclass(frozen=True)
class DataInfo:
    shape: tuple[int, ...]  # of one sample before any codec: (channels, height, width) or (features,)
    classes: int = 0  # 0 for unlabelled data
    class_names: tuple[str, ...] = ()
    count: int | None = None  # samples in one epoch, where that is known
    codec: dict[str, Any] | None = None  # the codec that has already compressed the samples, if any
    conditioner: dict[str, Any] | None = None  # the one whose features are stored beside the captions, if any
    buckets: tuple[tuple[int, int], ...] = ()  # the heights and widths of batches, where `shape` is only one
    digest: str | None = None  # identifies the stored content and its order, wherever it lies
    empty_classes: tuple[int, ...] = ()  # those without a sample, as far as that is known


@dataclass(frozen=True)
class Cursor:
    """Which batches a reader wants: this rank's slice of each global batch, from `step` on."""

    seed: int
    batch: int
    step: int = 0
    rank: int = 0
    ranks: int = 1
    saved: Sequence[Any] = ()  # on resuming, the `state()` of every rank that saved the checkpoint

    @property
    def share(self) -> range:
        """This rank's positions within a global batch."""
        return range(self.batch * self.rank // self.ranks, self.batch * (self.rank + 1) // self.ranks)


class Batches(Protocol):
    """Endless TensorDicts on the CPU with "x" (uint8 images, or floats) and "label" (int64) or "text"."""

    def __next__(self) -> TensorDict: ...

    def state(self) -> Any:
        """What resuming needs besides the step, as JSON values.

        It is cheap, and describes the position after the last batch returned, even if `next` has since raised.
        """

    def close(self) -> None:
        """Stop reading, without waiting for a stalled download or worker."""


@runtime_checkable
class Source(Protocol):
    """Endless, resumable batches."""

    @property
    def info(self) -> DataInfo: ...

    def batches(self, cursor: Cursor) -> Batches: ...


@runtime_checkable
class Codec(Protocol):
    """Translates between samples and the space in which the flow lives."""

    def shape(self, sample_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of one encoded sample."""

    def compress(self, x: Tensor) -> Tensor:
        """The costly and deterministic part of encoding, which shards may store."""

    def encode(self, compressed: Tensor) -> Tensor:
        """The cheap part, with any augmentation; gives float32."""

    def decode(self, x: Tensor) -> Tensor:
        """Back to samples; images lie in about [−1, 1]."""


@runtime_checkable
class Conditioner(Protocol):
    """Turns a batch's raw fields into the networks' condition.

    Its constructor receives those of `classes`, `class_names` and `empty_classes` that it names.
    """

    classes: int  # what the networks are built for

    def __call__(self, fields: TensorDict, drop: Tensor) -> TensorDict:
        """Samples with `drop` (B,) set get the empty condition. The result lies on the device of `drop`."""

    def parse(self, conditions: Sequence[Condition]) -> TensorDict:
        """Raw fields for the conditions that a user asks for."""

    def examples(self, count: int) -> list[Condition]:
        """Conditions that show a model's range."""


KINDS: dict[str, type] = {"source": Source, "codec": Codec, "conditioner": Conditioner}
