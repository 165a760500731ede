"""One way of scoring, to be applied alike to every model that is compared."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cafm.contracts.data import Source
from cafm.contracts.evaluation import Extractor, Metric
from cafm.errors import UsageError, require
from cafm.evaluation import cache
from cafm.evaluation.features import MOMENTS, as_features, extract, outputs_of
from cafm.evaluation.samples import Generated, Samples
from cafm.evaluation.scores import Scores
from cafm.evaluation.stored import Archive, open_samples
from cafm.model import Model
from cafm.pictures import is_image
from cafm.registry import make, settings
from cafm.sampling.protocols import arithmetic, written
from cafm.sampling.share import from_every_rank

SCORED_ROWS = 50_000  # the most samples whose features are kept for IS, KID, precision and recall
INCEPTION_WIDTH = 2048
DEFAULT_METRICS = ("Frechet", "PrecisionRecall", "KernelDistance")

log = logging.getLogger(__name__)


@dataclass
class _Yardstick:
    """An extractor, and what it saw in the reference."""

    extractor: Extractor
    dtype: torch.dtype
    tensors: dict[str, Tensor]
    reference: dict[str, Any]
    outputs: dict[str, Tensor]  # for one blank sample


@settings
class Evaluation:
    """Scores models, or stored samples, against a reference.

    reference: a source, built-in data, shards, a folder of images, or an `.npz` with images or statistics.
    samples: how many a model draws, and how many are taken from an endless source.
    metrics: by default, all those of the extractor that the reference allows.
    extractor: by default Inception for images, and Identity for anything else.
    every: the steps between evaluations during training, if there are any.
    best: the score that ranks models; by default the first.
    batch: how many samples a rank draws at once.
    reference_rows: how many references KID, precision and recall see. Distances of moments see them all.
    """

    def __init__(
        self,
        reference: str | Source | None = None,
        samples: int = 50_000,
        metrics: Sequence[Metric] | None = None,
        extractor: Extractor | None = None,
        seed: int = 0,
        every: int | None = None,
        best: str | None = None,
        batch: int | None = None,
        reference_rows: int = 10_000,
    ) -> None:
        require(min(samples, reference_rows) >= 2, "Scores need at least 2 samples and 2 references.")
        require(every is None or every >= 1, f"Evaluation.every must be at least 1, or None, not {every}.")
        require(batch is None or batch >= 1, f"The batch must be at least 1, not {batch}.")
        self.reference, self.samples, self.metrics, self.extractor = reference, samples, metrics, extractor
        self.seed, self.every, self.best, self.batch = seed, every, best, batch
        self.reference_rows = reference_rows
        self._yardsticks: dict[tuple[int, ...], _Yardstick] = {}

    def prepare(self, model: Model) -> None:
        """Do now what `score` does only once, so that a missing file stops a run at its start."""
        self._applicable(self._yardstick(model.sample_shape, model.device), _fields_of(model))

    def score(self, model: Model) -> Scores:
        """Under torch.distributed every rank calls this, and calls the network equally often."""
        yardstick = self._yardstick(model.sample_shape, model.device)
        metrics = self._applicable(yardstick, _fields_of(model))
        samples = Generated(
            model, self.samples, self.seed, self.batch, as_bytes=yardstick.dtype == torch.uint8
        )
        tensors = extract(samples, yardstick.extractor, model.device, SCORED_ROWS)
        scores = self._compare(samples, tensors, yardstick, metrics, model.device)
        if broken := sum(from_every_rank(samples.broken)):
            log.warning("%d of %d samples are not finite, so there are no scores.", broken, samples.count)
            scores.values.update(dict.fromkeys(scores.values, math.nan))
        return scores

    def score_data(
        self,
        what: str | Source,
        device: torch.device | str = "cpu",
        size: int | None = None,
        real: bool = True,
    ) -> Scores:
        """Stored samples, cropped to `size`. Scores of `real` data may share a table with any model's."""
        device = torch.device(device)
        samples = open_samples(what, size, None, self.samples)
        require(
            not (size and samples.count) or samples.shape[1:] == (size, size),
            f"{samples.name} holds arrays of the shape {samples.shape}, which cannot be cropped.",
        )
        yardstick = self._yardstick(samples.shape or ((3, size, size) if size else ()), device)
        tensors = _with_statistics(samples, yardstick.extractor, yardstick.outputs, device, SCORED_ROWS)
        metrics = self._applicable(yardstick, {name.partition(".")[0] for name in tensors}, exact=True)
        return self._compare(samples, tensors, yardstick, metrics, device, real and samples.protocol is None)

    def badness(self, scores: Scores) -> float:
        """What ranks models: the score `best`, turned so that lower is better. NaN ranks last."""
        return scores.badness(self.best or next(iter(scores.values)))

    def _yardstick(self, shape: tuple[int, ...], device: torch.device) -> _Yardstick:
        if shape in self._yardsticks:
            return self._yardsticks[shape]
        if self.reference is None:
            raise UsageError("Set Evaluation.reference to the real samples, or to their statistics.")
        size = shape[1] if is_image(shape) and shape[1] == shape[2] else None
        reference = open_samples(self.reference, size, shape[0] if is_image(shape) else None, self.samples)
        require(
            not (shape and reference.shape) or shape == reference.shape,
            f"The samples have the shape {shape}, but those of {reference.name} have {reference.shape}.",
        )
        blank = shape or reference.shape or (3, 8, 8)
        dtype = reference.dtype if reference.count else torch.uint8 if is_image(blank) else torch.float32
        extractor = self.extractor or make(
            "Inception" if dtype == torch.uint8 and is_image(blank) else "Identity"
        )
        if hasattr(extractor, "fit"):
            require(
                reference.count,
                f"{written(extractor)} needs samples, but {reference.name} has only statistics.",
            )
            extractor.fit(reference)
        outputs = outputs_of(extractor, torch.zeros(1, *blank, dtype=dtype, device=device))
        content = reference.digest()
        key = cache.digest(content, _identity(extractor), self.reference_rows)
        cacheable = bool(reference.files()) and hasattr(extractor, "digest")
        if not (tensors := cache.recall(key) if cacheable else None):
            tensors = _with_statistics(reference, extractor, outputs, device, self.reference_rows)
            if cacheable and reference.count:
                cache.remember(key, tensors)
        described = {
            "name": reference.name,
            "count": reference.count or None,
            "rows": len(tensors.get("vectors", ())),
            "digest": content,
        }
        tensors = {name: tensor.cpu() for name, tensor in tensors.items() if name != "labels"}
        self._yardsticks = {shape: _Yardstick(extractor, dtype, tensors, described, outputs)}
        return self._yardsticks[shape]

    def _applicable(self, yardstick: _Yardstick, fields: set[str], exact: bool = False) -> list[Metric]:
        """Defaults that cannot be computed are left out; a metric that was asked for is an error."""
        if not exact:
            fields = fields | set(yardstick.outputs) | {MOMENTS.get(name, name) for name in yardstick.outputs}
        referenced = {name.partition(".")[0] for name in yardstick.tensors}
        names = getattr(yardstick.extractor, "metrics", DEFAULT_METRICS)
        chosen = []
        for metric in self.metrics or [make(name) for name in names]:
            lacks = [f"the samples' {n}" for n in getattr(metric, "needs", ()) if n not in fields]
            lacks += [
                f"the reference's {n}" for n in getattr(metric, "needs_reference", ()) if n not in referenced
            ]
            problem = f"{type(metric).__name__} needs {' and '.join(lacks).replace('_', ' ')}"
            if not lacks:
                chosen.append(metric)
            elif self.metrics:
                raise UsageError(
                    f"{problem}, which this data and {written(yardstick.extractor)} do not give."
                )
        require(
            chosen,
            f"No metric of {written(yardstick.extractor)} applies to these samples and this reference.",
        )
        return chosen

    def _compare(
        self,
        samples: Samples,
        tensors: dict[str, Tensor],
        yardstick: _Yardstick,
        metrics: list[Metric],
        device: torch.device,
        real: bool = False,
    ) -> Scores:
        extractor, distance = yardstick.extractor, getattr(yardstick.extractor, "distance", "fd")
        generated = as_features(tensors, samples.count or None, distance, device)
        reference = as_features(yardstick.tensors, yardstick.reference["count"], distance, device)
        values, origins = {}, {}
        for metric in metrics:
            origin = {
                "settings": written(metric),
                "higher_is_better": getattr(metric, "higher_is_better", False),
            }
            with arithmetic(device):
                for name, value in metric(generated, reference).items():
                    require(name not in values, f"Two metrics give a score named {name}. Keep one of them.")
                    values[name], origins[name] = float(value), origin
        described = {
            "name": type(extractor).__name__,
            "settings": written(extractor),
            "digest": _identity(extractor),
        }
        values = from_every_rank(values)[0]  # ranks must agree to the last bit on which model is best
        return Scores(
            values,
            generated.count,
            samples.protocol,
            described,
            yardstick.reference,
            origins,
            samples.seed,
            real,
        )


def _fields_of(model: Model) -> set[str]:
    return {"labels"} if model.conditioner.classes else set()


def _identity(extractor: Extractor) -> str:
    return getattr(extractor, "digest", None) or cache.digest(written(extractor))


def _with_statistics(
    samples: Samples, extractor: Extractor, outputs: dict[str, Tensor], device: torch.device, keep: int
) -> dict[str, Tensor]:
    """A file's own statistics outrank those of its images: ADM's cover all of ImageNet, its images 10,000."""
    stored = samples.statistics if isinstance(samples, Archive) else {}
    width = len(stored.get("moments.mean", ()))
    fits = width == outputs["vectors"].shape[1] and (
        width != INCEPTION_WIDTH or getattr(extractor, "distance", "") == "fid"
    )
    require(
        fits or samples.count,
        f"{samples.name} holds only statistics of {width} features, unlike those of {written(extractor)}.",
    )
    tensors = extract(samples, extractor, device, keep) if samples.count else {}
    if fits:
        tensors = {name: tensor for name, tensor in tensors.items() if "moments" not in name} | stored
    finite = all(tensor.isfinite().all() for tensor in tensors.values())
    require(finite, f"The features of {samples.name} are not all finite.")
    return tensors
