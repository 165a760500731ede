"""Scoring samples."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor


class Moments(NamedTuple):
    """Float64. The covariance has the divisor N − 1."""

    mean: Tensor
    covariance: Tensor


@dataclass(frozen=True)
class Features:
    """What an extractor saw in a set of samples. Whatever the set or the extractor cannot give is None.

    Moments cover the whole set. The other tensors have one row for each sample of a bounded random subset.
    """

    count: int | None = None  # stored statistics do not tell
    moments: Moments | None = None  # of the vectors
    spatial_moments: Moments | None = None
    vectors: Tensor | None = None  # (N, features)
    logits: Tensor | None = None  # (N, the extractor's classes)
    predictions: Tensor | None = None  # (N,), in the data's classes
    labels: Tensor | None = None  # (N,), the classes that the samples are meant to show
    distance: str = "fd"  # what the Fréchet distance is called in this space


@runtime_checkable
class Extractor(Protocol):
    """uint8 images (B, C, H, W), or floats (B, ...) → "vectors" (B, features), on the samples' device.

    It may also give "logits", "predictions" and "spatial" (B, features).
    """

    def __call__(self, samples: Tensor) -> dict[str, Tensor]: ...


@runtime_checkable
class Metric(Protocol):
    """(generated features, reference features) → named numbers."""

    def __call__(self, generated: Features, reference: Features) -> dict[str, float]: ...


KINDS: dict[str, type] = {"extractor": Extractor, "metric": Metric}
