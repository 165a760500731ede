"""Where samples come from, and how they become a network's input."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypedDict, runtime_checkable

from tensordict import TensorDict
from torch import Tensor

Condition = int | str | None  # as a user gives it: a class number, a class name or prompt, or none
# For a model that takes fields: one sample's values by name, with any class as "label" or prompt as "text".
AnyCondition = Condition | Mapping[str, Any]
FieldKind = Literal["image", "mask", "array"]
LatentForm = Literal["scaled", "unscaled", "mean_std", "mean_logvar"]


class Field(TypedDict):
    """A further member of each sample. Images and masks are (C, H, W), and are cropped and mirrored with it."""

    kind: FieldKind
    shape: list[int]  # beside a sample of `DataInfo.shape`
    dtype: str


class Latents(NamedTuple):
    """Says that a source's arrays are latents that another program computed."""

    form: LatentForm
    size: int | None = None  # the side that their images are expected to have


@dataclass(frozen=True)
class ArrayInfo:
    """Describes samples that are numbers in their own units, and no images."""

    mean: tuple[float, ...] = (0.0,)  # of each channel
    std: tuple[float, ...] = (1.0,)
    axis: int | None = 0  # of one sample, along which its channels lie; None if it has only one
    columns: tuple[str, ...] = ()  # a table's header, without `label_column`
    label_column: str | None = None
    whole: tuple[int, ...] = ()  # the places of the columns that hold only whole numbers
    label_place: int = 0  # how many of the columns precede `label_column`
    class_counts: tuple[int, ...] = ()  # a table's rows in each class, in whose proportions samples are drawn

    @property
    def dtype(self) -> str:
        """float32, unless that would blur a channel: one far from zero, as with dates, or a vanishingly small one."""
        pairs = zip(self.mean, self.std, strict=True)
        blurred = any(abs(mean) > 1000 * std or 0 < std < 1e-30 for mean, std in pairs)
        return "float64" if blurred else "float32"


@dataclass(frozen=True)
class DataInfo:
    """What a source says about its data before any batch is read."""

    shape: tuple[int, ...]  # of one sample before any codec: (channels, height, width) for images
    classes: int = 0  # 0 for unlabelled data
    class_names: tuple[str, ...] = ()
    count: int | None = None  # samples in one epoch, where that is known
    codec: dict[str, Any] | None = None  # the codec that has already compressed the samples, if any
    conditioner: dict[str, Any] | None = None  # the one whose features are stored beside the captions, if any
    buckets: tuple[tuple[int, int], ...] = ()  # the heights and widths of batches, where `shape` is only one
    digest: str | None = None  # identifies the stored content and its order, wherever it lies
    empty_classes: tuple[int, ...] = ()  # those without a sample, as far as that is known
    floats: bool = False  # whether "x" is stored as floats of any scale, which a run then measures
    arrays: ArrayInfo | None = None  # for samples that were measured when they were packed
    latents: Latents | None = None  # `shape` is then that of the stored arrays
    fields: Mapping[str, Field] = field(default_factory=dict)  # what else each batch holds, by name


@dataclass(frozen=True)
class Cursor:
    """Which batches a reader wants: this rank's slice of each global batch, from `step` on."""

    seed: int
    batch: int
    step: int = 0
    rank: int = 0
    ranks: int = 1
    saved: Sequence[Any] = ()  # on resuming, the `state()` of every rank that saved the checkpoint
    accept_changes: bool = False  # whether the user goes on although the data may have changed since then

    @property
    def share(self) -> range:
        """This rank's positions within a global batch."""
        return range(self.batch * self.rank // self.ranks, self.batch * (self.rank + 1) // self.ranks)


class Batches(Protocol):
    """An endless iterator over one rank's batches."""

    def __next__(self) -> TensorDict:
        """Return a TensorDict of B samples on the CPU.

        "x" is (B, C, H, W) uint8 images or (B, ...) floats. Conditional data adds "label" (B,) as int64, or "text".
        Each of `info.fields` is (B, *its shape).
        """

    def state(self) -> Any:
        """Return what resuming needs besides the step, as JSON values.

        It must be cheap, and describe the position after the last batch returned, even if `next` has since raised.
        """

    def close(self) -> None:
        """Stop reading, without waiting for a stalled download or worker."""


@runtime_checkable
class Source(Protocol):
    """Supplies a run with endless batches that can be resumed at any step."""

    @property
    def info(self) -> DataInfo:
        """The data's shape, classes and size."""

    def batches(self, cursor: Cursor) -> Batches:
        """Start reading at `cursor`. Equal cursors give equal batches."""


@runtime_checkable
class ShardSource(Source, Protocol):
    """A source that reads the shards at `path`."""

    path: Any

    def once(self, batch: int = 256) -> Iterator[TensorDict]:
        """Yield every sample exactly once."""

    def is_indexed(self) -> bool:
        """Whether the samples are read by index, so that the ranks' batches add up to whole epochs."""


@runtime_checkable
class Codec(Protocol):
    """Translates between samples and the space in which the flow lives.

    A training batch passes through `encode(compress(x))`, and a generated one through `decode`.
    """

    def shape(self, sample_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of one encoded sample, given that of one sample of the data."""

    def compress(self, x: Tensor) -> Tensor:
        """Do the costly and deterministic part of encoding on a source's "x" (B, ...). Shards may store it."""

    def encode(self, compressed: Tensor) -> Tensor:
        """Do the cheap part, with any augmentation. Return float32 of shape (B, *shape)."""

    def decode(self, x: Tensor) -> Tensor:
        """Turn x (B, *shape) back into samples. Images are (B, C, H, W) and lie in about [−1, 1]."""


@runtime_checkable
class Conditioner(Protocol):
    """Turns a batch's raw fields into the networks' condition.

    Its constructor receives those of `classes`, `class_names`, `empty_classes` and `fields` that it names.
    """

    classes: int  # what the networks are built for

    def __call__(self, fields: TensorDict, drop: Tensor) -> TensorDict:
        """Return the condition of B samples, on the device of `drop`.

        `fields` come from a source or from `parse`. Samples for which `drop` (B,) is True get the empty condition.
        """

    def parse(self, conditions: Sequence[Condition]) -> TensorDict:
        """Turn a user's class numbers, class names or prompts into fields like those of a source."""

    def examples(self, count: int) -> list[Condition]:
        """Return `count` conditions that show the model's range, for previews."""
