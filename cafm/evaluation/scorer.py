"""Scores samples with one extractor against one reference."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from cafm.core.contracts.evaluation import Extractor, Features, Metric
from cafm.core.contracts.options import ExtractorOptions, MetricOptions
from cafm.core.registry import make, written
from cafm.evaluation import cache
from cafm.evaluation.features import MOMENTS, as_features, extract, outputs_of
from cafm.evaluation.identity import code_of
from cafm.evaluation.samples import Samples
from cafm.evaluation.scores import Scores
from cafm.parallel.share import from_every_rank
from cafm.utils.errors import require
from cafm.utils.pictures import is_image
from cafm.utils.precision import arithmetic
from cafm.utils.urls import shown

SCORED_ROWS = 50_000  # the most samples whose features are kept for IS, KID, precision and recall
INCEPTION_WIDTH = 2048  # files of statistics do not name their extractor; this width is taken for Inception's


class Scorer:
    """An extractor with its features of a reference, up to `rows` of them, for samples of one shape."""

    def __init__(
        self,
        reference: Samples,
        extractor: Extractor | None,
        shape: tuple[int, ...],
        rows: int,
        device: torch.device,
    ) -> None:
        require(
            not (shape and reference.shape) or shape == reference.shape,
            f"The samples have the shape {shape}, but those of {reference.name} have {reference.shape}. "
            "Use a reference of their size, or a folder of images, which is cropped to fit.",
        )
        shape = shape or reference.shape or (3, 8, 8)  # any will do if both sides are only statistics
        usual = torch.uint8 if is_image(shape) else torch.float32
        self.dtype = reference.dtype if reference.count else usual
        pictures = self.dtype == torch.uint8 and is_image(shape)
        self.extractor: Extractor = extractor or make(
            "Inception" if pictures else "ZScores" if reference.arrays else "Identity"
        )
        self.name, self.options = type(self.extractor).__name__, ExtractorOptions(self.extractor)
        self.class_names: Sequence[str] = ()  # of the extractor's predictions, where they are known
        if self.options.fit:
            require(reference.count, f"{self.name} needs samples, but {reference.name} has only statistics.")
            self.options.fit(reference)
            self.class_names = reference.class_names
        self.outputs = outputs_of(self.extractor, torch.zeros(1, *shape, dtype=self.dtype, device=device))
        self.weights = self.options.digest or cache.digest(written(self.extractor))
        self.reference, self.rows, self.device = reference, rows, device

    @cached_property
    def description(self) -> dict[str, Any]:
        """The reference as scores record it. Its digest may read every file."""
        return self.reference.describe(self.rows)

    @property
    def key(self) -> str:
        """A digest of all that the reference's features depend on."""
        parts = [self.description["digest"], self.weights, self.rows]
        return cache.digest(*parts, code) if (code := code_of(self.extractor)) else cache.digest(*parts)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The reference's features, which may take hours the first time."""
        cacheable = self.reference.count and self.reference.cacheable and self.options.digest
        if not (tensors := cache.load(self.key) if cacheable else None):
            tensors = self.measure(self.reference, self.device, self.rows)
            if cacheable:
                cache.save(self.key, tensors)
        return {name: tensor.cpu() for name, tensor in tensors.items()}

    def measure(self, samples: Samples, device: torch.device, rows: int = SCORED_ROWS) -> dict[str, Tensor]:
        """Extract the samples' features.

        A file's own statistics replace those of its images. ADM's file has 10,000 images, but the
        statistics of all of ImageNet.
        """
        stored = self._statistics(samples)
        tensors = extract(samples, self.extractor, device, rows) if samples.count else {}
        if stored:
            tensors = {name: tensor for name, tensor in tensors.items() if "moments" not in name} | stored
        finite = all(tensor.isfinite().all() for tensor in tensors.values())
        require(finite, f"The features of {samples.name} are not all finite.")
        return tensors

    def metrics(self, samples: Samples, asked: Sequence[Metric] | None) -> list[Metric]:
        """Choose the metrics. If one cannot be computed, a default is left out; one `asked` for raises."""
        given = _fields(self._statistics(samples))
        if samples.count:
            given = given or {MOMENTS[name] for name in self.outputs if name in MOMENTS}
            given |= set(self.outputs)
            if samples.labelled and _class_mapping(samples.class_names, self.class_names) is not None:
                given.add("labels")
        chosen = []
        for metric in asked or [make(name) for name in self.options.metrics]:
            lacks = [f"{name} of the samples" for name in MetricOptions(metric).needs if name not in given]
            for name in set(MetricOptions(metric).needs_reference) - _fields(self.tensors):
                lacks.append(f"{name} of the reference")
            require(
                not (lacks and asked),
                f"{type(metric).__name__} needs the {' and the '.join(lacks).replace('_', ' ')}, "
                f"which {self.name} cannot take from {samples.name} and {self.reference.name}.",
            )
            if not lacks:
                chosen.append(metric)
        require(chosen, f"No metric of {self.name} applies to {samples.name} and {self.reference.name}.")
        return chosen

    def score(self, samples: Samples, asked: Sequence[Metric] | None, device: torch.device) -> Scores:
        """Score the samples with the metrics that were `asked` for, or else with the extractor's defaults."""
        metrics = self.metrics(samples, asked)
        tensors = self.measure(samples, device)
        if "labels" in tensors and (numbers := _class_mapping(samples.class_names, self.class_names)):
            tensors["labels"] = tensors["labels"].new_tensor(numbers)[tensors["labels"]]
        generated = as_features(tensors, samples.count, self.options.distance, device)
        real = as_features(self.tensors, self.reference.count, self.options.distance, device)
        values, origins = apply_metrics(metrics, generated, real, device)
        extractor = {"name": self.name, **_settings(self.extractor), "digest": self.weights}
        return Scores(
            values, generated.count, samples.protocol, extractor, self.description, origins, samples.seed
        )

    def _statistics(self, samples: Samples) -> dict[str, Tensor]:
        """The statistics in the samples' file, if they can be this extractor's."""
        width = len(samples.statistics.get("moments.mean", ()))
        foreign = width == INCEPTION_WIDTH and self.options.distance != "fid"
        fits = width == self.outputs["vectors"].shape[1] and not foreign
        require(
            fits or samples.count,
            f"{samples.name} holds only statistics of {width} features, which are not {self.name}'s.",
        )
        return dict(samples.statistics) if fits else {}


def apply_metrics(
    metrics: Sequence[Metric], generated: Features, real: Features, device: torch.device
) -> tuple[dict[str, float], dict[str, Any]]:
    """Compute the `values` of `Scores`, and the record of their `metrics`, from two sets of features."""
    values, origins = {}, {}
    for metric in metrics:
        with arithmetic(device):
            results = metric(generated, real)
        higher = MetricOptions(metric).higher_is_better
        for name, value in results.items():
            require(name not in values, f"Two metrics give a score named {name}. Keep one of them.")
            values[name] = float(value)
            origins[name] = {**_settings(metric), "higher_is_better": higher}
    return from_every_rank(values)[0], origins  # ranks must agree to the last bit on which model is best


def _settings(component: Any) -> dict[str, str]:
    """As scores record a component: its arguments without URLs' signatures, and a digest of a user's code."""
    # `shown` cuts off all that follows a URL's query, so it gets each quoted argument on its own.
    settings = "'".join(map(shown, written(component).split("'")))
    return {"settings": settings} | ({"code": code} if (code := code_of(component)) else {})


def _class_mapping(names: Sequence[str], known: Sequence[str]) -> list[int] | None:
    """The number that each class has in `known`.

    It is empty if one side only numbers its classes, and None if the two sides have different classes.
    """
    places = {name: place for place, name in enumerate(known)}
    if places.keys() >= set(names):
        return [places[name] for name in names]
    unnamed = any(list(side) == list(map(str, range(len(side)))) for side in (names, known))
    return [] if unnamed and places.keys().isdisjoint(names) else None


def _fields(tensors: Collection[str]) -> set[str]:
    """The fields of `Features` that these flat tensors fill."""
    return {name.partition(".")[0] for name in tensors}
