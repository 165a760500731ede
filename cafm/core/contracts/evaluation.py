"""Scoring samples."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor


class Moments(NamedTuple):
    """The mean (features,) and covariance (features, features) in float64. The divisor is N − 1."""

    mean: Tensor
    covariance: Tensor


@dataclass(frozen=True)
class Features:
    """What an extractor found in a set of samples. Whatever the set or the extractor cannot give is None.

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
    """Maps samples to the feature vectors that metrics compare."""

    def __call__(self, samples: Tensor) -> dict[str, Tensor]:
        """Map uint8 images (B, C, H, W), or floats (B, ...), to tensors on the samples' device.

        The result has "vectors" (B, features). It may also have "spatial" (B, features), "logits" (B, classes)
        and "predictions" (B,).
        """


@runtime_checkable
class Metric(Protocol):
    """Scores the features of generated samples against those of the reference."""

    def __call__(self, generated: Features, reference: Features) -> dict[str, float]:
        """Return one or more numbers by name, such as {"fid": 2.06}."""
