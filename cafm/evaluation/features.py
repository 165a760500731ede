"""From a set of samples to its features, with the work shared among ranks and memory bounded."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from cafm.core.contracts.evaluation import Extractor, Features, Moments
from cafm.evaluation.frechet import RunningMoments
from cafm.evaluation.samples import Samples
from cafm.parallel.share import Share, progress, summed
from cafm.utils.errors import require
from cafm.utils.precision import arithmetic

MAX_FEATURES = 8192  # a covariance of this size takes 0.5 GB, and its eigenvectors minutes
ROWS = ("vectors", "logits", "predictions", "labels")
MOMENTS = {"vectors": "moments", "spatial": "spatial_moments"}


@torch.no_grad()
def extract(samples: Samples, extractor: Extractor, device: torch.device, keep: int) -> dict[str, Tensor]:
    """The tensors of `Features`, on every rank: moments of all samples, and rows for at most `keep`."""
    require(samples.count >= 2, f"{samples.name} has {samples.count} sample, but scores need at least 2.")
    share, places = Share.of(samples.count, samples.batch), _places(samples.count, keep).to(device)
    rows: dict[str, Tensor] = {}
    sums: dict[str, RunningMoments] = {}
    with progress(f"scoring {samples.name}", samples.count) as bar:
        for span, part in zip(share.spans(), samples.read(share), strict=True):
            outputs = outputs_of(extractor, part.x.to(device))
            if part.labels is not None:
                outputs["labels"] = part.labels.to(device)
            rows = rows or {
                name: output.new_zeros(min(keep, samples.count), *output.shape[1:])
                for name, output in outputs.items()
                if name in ROWS
            }
            sums = sums or {
                name: RunningMoments(outputs[name].shape[1], device) for name in MOMENTS if name in outputs
            }
            where = places[span.start : span.stop]
            for name, kept in rows.items():
                kept[where[where >= 0]] = outputs[name][: len(span)][where >= 0]
            for name, running in sums.items():
                running.add(outputs[name][: len(span)])
            bar.update(min(len(span) * share.ranks, samples.count - bar.n))
    tensors = {name: summed(kept) for name, kept in rows.items()}  # each row is zero on all ranks but one
    for name, running in sums.items():
        summed(running.total)
        summed(running.products)
        mean, covariance = running.moments(samples.count)
        tensors |= {f"{MOMENTS[name]}.mean": mean, f"{MOMENTS[name]}.covariance": covariance}
    return tensors


@torch.no_grad()
def outputs_of(extractor: Extractor, x: Tensor) -> dict[str, Tensor]:
    with arithmetic(x.device):
        outputs = dict(extractor(x))
    name, vectors = type(extractor).__name__, outputs.get("vectors", torch.empty(0))
    require(
        vectors.ndim == 2 and len(vectors) == len(x),
        f'The extractor {name} must give "vectors" of the shape (samples, features).',
    )
    require(
        vectors.shape[1] <= MAX_FEATURES,
        f"{name} gives {vectors.shape[1]:,} features, more than {MAX_FEATURES:,}. Use another extractor.",
    )
    return outputs


def as_features(
    tensors: Mapping[str, Tensor], count: int | None, distance: str, device: torch.device
) -> Features:
    placed = {name: tensor.to(device) for name, tensor in tensors.items()}
    moments, spatial = (
        Moments(placed[f"{name}.mean"], placed[f"{name}.covariance"]) if f"{name}.mean" in placed else None
        for name in MOMENTS.values()
    )
    return Features(count, moments, spatial, distance=distance, **{name: placed.get(name) for name in ROWS})


def _places(count: int, keep: int) -> Tensor:
    """Each sample's row, or −1. The choice is random because stored sets are often sorted by class."""
    chosen = np.sort(np.random.RandomState(0).permutation(count)[:keep])
    return torch.full((count,), -1).index_put_((torch.from_numpy(chosen),), torch.arange(len(chosen)))
