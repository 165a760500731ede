"""Extracts the features of a set of samples, shared among ranks and in bounded memory."""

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
ROWS = ("vectors", "logits", "predictions", "labels")  # the fields of `Features` with a row for each sample
MOMENTS = {"vectors": "moments", "spatial": "spatial_moments"}  # an extractor's output → field of `Features`


@torch.no_grad()
def extract(samples: Samples, extractor: Extractor, device: torch.device, keep: int) -> dict[str, Tensor]:
    """Compute the tensors for `as_features` on every rank: moments of all samples, and up to `keep` rows."""
    require(samples.count >= 2, f"{samples.name} has {samples.count} sample, but scores need at least 2.")
    share, places = Share.of(samples.count, samples.batch), _places(samples.count, keep).to(device)
    rows: dict[str, Tensor] = {}
    sums: dict[str, RunningMoments] = {}
    with progress(f"scoring {samples.name}", samples.count) as bar:
        for span, (x, labels) in zip(share.spans(), samples.read(share), strict=True):
            outputs = outputs_of(extractor, x.to(device))
            if labels is not None:
                outputs["labels"] = labels.to(device)
            where = places[span.start : span.stop]
            for name, output in outputs.items():
                if name in ROWS:
                    if name not in rows:
                        rows[name] = output.new_zeros(min(keep, samples.count), *output.shape[1:])
                    rows[name][where[where >= 0]] = output[: len(span)][where >= 0]
                if name in MOMENTS:
                    if name not in sums:
                        sums[name] = RunningMoments(output.shape[1], device)
                    sums[name].add(output[: len(span)])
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
    """Run an extractor on one batch, and check what it gives."""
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


def as_features(tensors: Mapping[str, Tensor], count: int, distance: str, device: torch.device) -> Features:
    """Assemble `Features` from the flat tensors that `extract`, the cache and files of statistics hold."""
    placed = {name: tensor.to(device) for name, tensor in tensors.items()}
    moments, spatial = (
        Moments(placed[f"{name}.mean"], placed[f"{name}.covariance"]) if f"{name}.mean" in placed else None
        for name in MOMENTS.values()
    )
    rows = {name: placed.get(name) for name in ROWS}
    return Features(count or None, moments, spatial, distance=distance, **rows)


def _places(count: int, keep: int) -> Tensor:
    """The row that keeps each sample, or −1. It is random, because stored sets are often sorted by class."""
    chosen = np.sort(np.random.RandomState(0).permutation(count)[:keep])
    return torch.full((count,), -1).index_put_((torch.from_numpy(chosen),), torch.arange(len(chosen)))
