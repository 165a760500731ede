"""An extractor together with what it saw in the reference."""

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
INCEPTION_WIDTH = 2048
DEFAULT_METRICS = ("Frechet", "PrecisionRecall", "KernelDistance")


class Scorer:
    """For samples of one shape. It keeps the features of at most `rows` references."""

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
        shape = shape or reference.shape or (3, 8, 8)  # statistics on both sides tell no shape
        self.dtype = reference.dtype if reference.count else torch.uint8 if is_image(shape) else torch.float32
        pictures = self.dtype == torch.uint8 and is_image(shape)
        self.extractor: Extractor = extractor or make("Inception" if pictures else "Identity")
        self.name, self.distance = type(self.extractor).__name__, ExtractorOptions(self.extractor).distance
        self.class_names: Sequence[str] = ()  # of the extractor's predictions, where they are known
        if fit := ExtractorOptions(self.extractor).fit:
            require(reference.count, f"{self.name} needs samples, but {reference.name} has only statistics.")
            fit(reference)
            self.class_names = reference.class_names
        self.outputs = outputs_of(self.extractor, torch.zeros(1, *shape, dtype=self.dtype, device=device))
        self.weights = ExtractorOptions(self.extractor).digest or cache.digest(written(self.extractor))
        self.code = code_of(self.extractor)
        self.source, self.rows, self.device = reference, rows, device
        self.count = reference.count or None

    @cached_property
    def reference(self) -> dict[str, Any]:
        return describe_reference(self.source, self.rows)

    @property
    def key(self) -> str:
        return cache.digest(self.reference["digest"], self.weights, self.rows, *filter(None, [self.code]))

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The reference's features, which may take hours the first time."""
        cacheable = self.count and self.source.known_by_content and ExtractorOptions(self.extractor).digest
        if not (tensors := cache.recall(self.key) if cacheable else None):
            tensors = self.measure(self.source, self.device, self.rows)
            if cacheable:
                cache.remember(self.key, tensors)
        return {name: tensor.cpu() for name, tensor in tensors.items()}

    def measure(self, samples: Samples, device: torch.device, rows: int = SCORED_ROWS) -> dict[str, Tensor]:
        """A file's own statistics outrank its images: ADM's cover all of ImageNet, its images 10,000."""
        stored = self._statistics(samples)
        tensors = extract(samples, self.extractor, device, rows) if samples.count else {}
        if stored:
            tensors = {name: tensor for name, tensor in tensors.items() if "moments" not in name} | stored
        finite = all(tensor.isfinite().all() for tensor in tensors.values())
        require(finite, f"The features of {samples.name} are not all finite.")
        return tensors

    def metrics(self, samples: Samples, asked: Sequence[Metric] | None) -> list[Metric]:
        """Defaults that cannot be computed are left out; a metric that was asked for is an error."""
        given = _fields(self._statistics(samples))
        if samples.count:
            given = given or {MOMENTS[name] for name in self.outputs if name in MOMENTS}
            labelled = samples.labelled and _renumbering(samples.class_names, self.class_names) is not None
            given |= set(self.outputs) | ({"labels"} if labelled else set())
        chosen = []
        for metric in asked or [make(name) for name in ExtractorOptions(self.extractor).metrics]:
            lacks = [f"{name} of the samples" for name in MetricOptions(metric).needs if name not in given]
            for name in set(MetricOptions(metric).needs_reference) - _fields(self.tensors):
                lacks.append(f"{name} of the reference")
            require(
                not (lacks and asked),
                f"{type(metric).__name__} needs the {' and the '.join(lacks).replace('_', ' ')}, "
                f"which {self.name} cannot take from {samples.name} and {self.reference['name']}.",
            )
            chosen += [] if lacks else [metric]
        require(chosen, f"No metric of {self.name} applies to {samples.name} and {self.reference['name']}.")
        return chosen

    def score(self, samples: Samples, asked: Sequence[Metric] | None, device: torch.device) -> Scores:
        metrics = self.metrics(samples, asked)
        tensors = self.measure(samples, device)
        if "labels" in tensors and (numbers := _renumbering(samples.class_names, self.class_names)):
            tensors["labels"] = tensors["labels"].new_tensor(numbers)[tensors["labels"]]
        generated = as_features(tensors, samples.count or None, self.distance, device)
        reference = as_features(self.tensors, self.count, self.distance, device)
        extractor = {"name": self.name, **_settings(self.extractor), "digest": self.weights}
        return scores_of(samples, metrics, generated, reference, extractor, self.reference, device)

    def _statistics(self, samples: Samples) -> dict[str, Tensor]:
        """Files do not name their extractor. 2,048 features are taken for Inception's, as everyone's are."""
        width = len(samples.statistics.get("moments.mean", ()))
        fits = width == self.outputs["vectors"].shape[1] and (
            width != INCEPTION_WIDTH or self.distance == "fid"
        )
        require(
            fits or samples.count,
            f"{samples.name} holds only statistics of {width} features, which are not {self.name}'s.",
        )
        return dict(samples.statistics) if fits else {}


def describe_reference(reference: Samples, rows: int) -> dict[str, Any]:
    """As scores record it. Its digest reads every file."""
    return {
        "name": reference.name,
        "count": reference.count or None,
        "rows": min(reference.count, rows),
        "digest": reference.digest(),
    }


def scores_of(
    samples: Samples,
    metrics: Sequence[Metric],
    generated: Features,
    real: Features,
    extractor: dict[str, Any],
    reference: dict[str, Any],
    device: torch.device,
) -> Scores:
    """Apply the metrics to two sets of features. `extractor` and `reference` are for the record."""
    values, origins = {}, {}
    for metric in metrics:
        with arithmetic(device):
            results = metric(generated, real)
        higher = MetricOptions(metric).higher_is_better
        for name, value in results.items():
            require(name not in values, f"Two metrics give a score named {name}. Keep one of them.")
            values[name] = float(value)
            origins[name] = {**_settings(metric), "higher_is_better": higher}
    return Scores(
        values=from_every_rank(values)[0],  # ranks must agree to the last bit on which model is best
        count=generated.count,
        protocol=samples.protocol,
        extractor=extractor,
        reference=reference,
        metrics=origins,
        seed=samples.seed,
    )


def _settings(component: Any) -> dict[str, str]:
    """As scores record a component: its arguments without URLs' signatures, and a digest of a user's code."""
    settings = "'".join(map(shown, written(component).split("'")))
    return {"settings": settings} | ({"code": code} if (code := code_of(component)) else {})


def _renumbering(names: Sequence[str], known: Sequence[str]) -> list[int] | None:
    """Each name's place in `known`; empty where only numbers can be compared; None for other classes."""
    places = {name: place for place, name in enumerate(known)}
    if places.keys() >= set(names):
        return [places[name] for name in names]
    unnamed = any(list(side) == list(map(str, range(len(side)))) for side in (names, known))
    return [] if unnamed and places.keys().isdisjoint(names) else None


def _fields(tensors: Collection[str]) -> set[str]:
    return {name.partition(".")[0] for name in tensors}
