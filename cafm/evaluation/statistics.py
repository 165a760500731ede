"""Scores that follow from two files of statistics alone, and so need no extractor's weights."""

from collections.abc import Sequence

import torch

from cafm.core.contracts.evaluation import Extractor, Metric
from cafm.core.contracts.options import ExtractorOptions, MetricOptions
from cafm.core.registry import make
from cafm.evaluation.features import as_features
from cafm.evaluation.samples import Samples
from cafm.evaluation.scorer import INCEPTION_WIDTH, apply_metrics
from cafm.evaluation.scores import Scores
from cafm.utils.errors import require

DISTANCES = {"moments": "Frechet", "spatial_moments": "SpatialFrechet"}


def compare_statistics(
    samples: Samples,
    reference: Samples,
    extractor: Extractor | None,
    metrics: Sequence[Metric] | None,
    rows: int,
    device: torch.device,
) -> Scores | None:
    """Score one file's statistics against another's. Return None if the scores need more than both hold."""
    sides = samples, reference
    shared = [name for name in DISTANCES if all(f"{name}.mean" in side.statistics for side in sides)]
    enough = all(_needs_only(metric, shared) for metric in metrics) if metrics else not samples.count
    if "moments" not in shared or not enough or ExtractorOptions(extractor).fit:
        return None
    for name in shared:
        ours, theirs = (len(side.statistics[f"{name}.mean"]) for side in sides)
        require(
            ours == theirs,
            f"{samples.name} has statistics of {ours} features, but {reference.name} of {theirs}. "
            "Compute both with one extractor.",
        )
    inception = len(samples.statistics["moments.mean"]) == INCEPTION_WIDTH
    if extractor is None and inception:
        extractor = make("Inception")
    distance = ExtractorOptions(extractor).distance
    if inception != (distance == "fid"):  # the statistics are another extractor's
        return None
    for side in sides:
        finite = all(tensor.isfinite().all() for tensor in side.statistics.values())
        require(finite, f"The statistics in {side.name} are not all finite.")
    generated, real = (as_features(side.statistics, side.count, distance, device) for side in sides)
    metrics = metrics or [make(DISTANCES[name]) for name in shared]
    values, origins = apply_metrics(metrics, generated, real, device)
    record = {"name": type(extractor).__name__ if extractor else "unknown", "settings": "", "digest": ""}
    return Scores(
        values, generated.count, samples.protocol, record, reference.describe(rows), origins, samples.seed
    )


def _needs_only(metric: Metric, fields: list[str]) -> bool:
    needs = {*MetricOptions(metric).needs, *MetricOptions(metric).needs_reference}
    return bool(needs) and needs <= set(fields)
