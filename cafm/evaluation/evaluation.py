"""`Evaluation`: one way of scoring, to be applied alike to every model that is compared."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cafm.core.contracts.data import AnyCondition, ArrayInfo, ShardSource, Source
from cafm.core.contracts.evaluation import Extractor, Metric
from cafm.core.registry import settings, written
from cafm.evaluation.cache import digest
from cafm.evaluation.conditions import DataConditions
from cafm.evaluation.identity import code_of
from cafm.evaluation.samples import GeneratedSamples, Samples
from cafm.evaluation.scorer import Scorer
from cafm.evaluation.scores import Scores
from cafm.evaluation.statistics import compare_statistics
from cafm.evaluation.stored import SampleLocation, open_samples, stated_arrays
from cafm.models.model import Model
from cafm.parallel.share import from_every_rank
from cafm.utils.errors import UsageError, require
from cafm.utils.pictures import is_image

log = logging.getLogger(__name__)


@settings
class Evaluation:
    """Scores models, or stored samples, against real data.

    In Python, build it with `cafm.make("Evaluation", reference=...)`. `score(model)` draws samples and
    `score_data(path)` reads them. Both return `Scores`, which `cafm.evaluation.table` compares.
    The reference's features are computed once, and cached on disk.

    reference: a source, built-in data, shards, anything that `cafm pack` reads, or an `.npz` with statistics.
    samples: how many a model draws, and how many are taken from an endless source.
    metrics: by default, all of the extractor's that the reference allows.
    extractor: by default Inception for images, ZScores for tables and arrays, and Identity for anything else.
    seed: of the samples that a model draws.
    every: the steps between evaluations during training; by default there are none.
    best: the name of the score that ranks models; by default the first.
    batch: how many samples a rank draws at once.
    reference_rows: how many real samples KID, precision and recall use. FID and sFID use them all.
    conditions: data whose classes, captions and fields the samples are drawn for. For a model that takes fields,
        it is the reference by default.
    """

    def __init__(
        self,
        reference: str | Sequence[str] | Source | None = None,
        samples: int = 50_000,
        metrics: Sequence[Metric] | None = None,
        extractor: Extractor | None = None,
        seed: int = 0,
        every: int | None = None,
        best: str | None = None,
        batch: int | None = None,
        reference_rows: int = 10_000,
        conditions: str | None = None,
    ) -> None:
        require(min(samples, reference_rows) >= 2, "Scores need at least 2 samples and 2 references.")
        require(every is None or every >= 1, f"Evaluation.every must be at least 1, or None, not {every}.")
        require(batch is None or batch >= 1, f"The batch must be at least 1, not {batch}.")
        self.reference: Any = reference  # a run may also give `Samples`
        self.samples, self.metrics, self.extractor = samples, metrics, extractor
        self.seed, self.every, self.best, self.batch = seed, every, best, batch
        self.reference_rows, self.conditions = reference_rows, conditions
        self.own_conditions: Callable[[int], Sequence[AnyCondition]] | None = None  # a run's, by their number
        self._scorers: dict[tuple[object, ...], Scorer] = {}
        self._references: dict[tuple[object, ...], Samples] = {}
        self._conditions: dict[str, DataConditions] = {}

    def check(self, shape: tuple[int, ...], device: torch.device, arrays: ArrayInfo | None = None) -> str:
        """Refuse a reference or an extractor that does not suit such samples. Return the reference's name."""
        shape = self.reference.shape if isinstance(self.reference, Samples) else shape
        return self._scorer(shape, device, arrays=arrays).reference.name

    def reference_digest(self, shape: tuple[int, ...], arrays: ArrayInfo | None = None) -> str:
        """Identify the reference by its content, as it is read for such samples."""
        return self._reference(shape, shape[0] if is_image(shape) else None, arrays).digest()

    def prepare(self, model: Model) -> str:
        """Compute the reference's features now, so that a missing file stops a run at its start.

        Returns a digest of all that the scores depend on, apart from the model and its parts.
        """
        scorer, samples = self._for_model(model)
        metrics = [written(metric) + code_of(metric) for metric in scorer.metrics(samples, self.metrics)]
        given = [samples.conditions.digest] if isinstance(samples.conditions, DataConditions) else []
        given += ["the data's conditions"] if self.own_conditions else []
        return digest(scorer.key, model.protocol(), self.samples, self.seed, *metrics, *given)

    def score(self, model: Model) -> Scores:
        """Draw `samples` samples from a model, under its own sampling settings, and score them.

        The samples are not kept. If any is not finite, every score is NaN. Under torch.distributed,
        every rank must call this; the ranks share the work, and all get the same scores.
        """
        scorer, samples = self._for_model(model)
        scores = scorer.score(samples, self.metrics, model.device)
        if self.every:
            self.as_loss(scores)  # a misspelt `best` fails at step 0
        if non_finite := sum(from_every_rank(samples.non_finite)):
            log.warning("%d of %d samples are not finite, so there are no scores.", non_finite, samples.count)
            return replace(scores, values=dict.fromkeys(scores.values, math.nan))
        return scores

    def score_data(
        self,
        what: SampleLocation,
        device: torch.device | str = "cpu",
        size: int | None = None,
        real: bool = True,
        arrays: ArrayInfo | None = None,
    ) -> Scores:
        """Score stored samples.

        what: a folder from `cafm sample`, or anything that `reference` may be.
        device: where the extractor runs.
        size: the side to which image files are cropped first.
        real: whether they are real data, whose scores may share a table with any model's. Samples from
            `cafm sample` never count as real.
        arrays: says that they are no images, as a model's `arrays` does. Packed and drawn samples say so themselves.
        """
        device = torch.device(device)
        arrays = arrays or stated_arrays(what) or stated_arrays(self.reference)
        samples = open_samples(what, size, None, self.samples, arrays)
        if arrays := arrays or samples.arrays:
            scores = self._scorer(samples.shape, device, arrays=arrays).score(samples, self.metrics, device)
            return replace(scores, real=real and samples.protocol is None)
        shape = samples.shape or ((3, size, size) if size else ())
        require(not size or shape[1:] == (size, size), f"{samples.name} is packed, so it cannot be cropped.")
        reference = None
        if samples.statistics:
            reference, rows = self._reference(shape, channels=None), self.reference_rows
            if known := compare_statistics(samples, reference, self.extractor, self.metrics, rows, device):
                return replace(known, real=real)
        if (shape, None) not in self._scorers:
            reference = self._reference(shape, channels=None)
            if is_image(shape) and is_image(reference.shape) and shape[0] != reference.shape[0]:
                coloured = samples.count and samples.coloured
                if coloured or shape[0] == 1:  # convert the reference, as for the model that drew them
                    reference = self._reference(shape, shape[0])
                if not coloured and shape[0] != reference.shape[0]:  # grey samples lose nothing in conversion
                    samples = open_samples(what, size, reference.shape[0], self.samples)
                    shape = samples.shape or reference.shape
        scores = self._scorer(shape, device, reference).score(samples, self.metrics, device)
        return replace(scores, real=real and samples.protocol is None)

    def as_loss(self, scores: Scores) -> float:
        """Return the score `best`, negated if necessary so that lower is better. NaN becomes infinity."""
        return scores.as_loss(self.best or next(iter(scores.values)))

    def _for_model(self, model: Model) -> tuple[Scorer, GeneratedSamples]:
        require(
            isinstance(model, Model),
            f"`score` takes a model, as from cafm.load(RUN), not a {type(model).__name__}. "
            "For stored samples, use `score_data`.",
        )
        if isinstance(self.reference, Samples) and model.any_size and model.draws_images:
            model = model.with_size(*self.reference.shape[1:])  # a run's data may have another aspect ratio
        scorer = self._scorer(model.sample_shape, model.device, arrays=model.arrays)
        as_bytes = scorer.dtype == torch.uint8
        if self.own_conditions and not self.conditions:
            own = self.own_conditions(self.samples)
            samples = GeneratedSamples(model, self.samples, self.seed, self.batch, as_bytes, own)
            samples.protocol = {**(samples.protocol or {}), "labels": "the data's"}
            return scorer, samples
        conditions = self._conditions_of(model)
        samples = GeneratedSamples(model, self.samples, self.seed, self.batch, as_bytes, conditions)
        if conditions:
            samples.protocol = {**(samples.protocol or {}), "labels": f"chosen {conditions.digest[:12]}"}
        return scorer, samples

    def _conditions_of(self, model: Model) -> DataConditions | None:
        if not (self.conditions or model.fields):
            return None
        reference = self.reference.path if isinstance(self.reference, ShardSource) else self.reference
        source = self.conditions or ("::".join(reference) if isinstance(reference, list) else reference)
        if not isinstance(source, str | Path):
            raise UsageError("This model needs fields. Set Evaluation.conditions to data that has them.")
        key = digest(written(model.conditioner), model.sample_shape, _layout(model.arrays))
        if key not in self._conditions:
            try:
                self._conditions = {key: DataConditions(str(source), model, self.samples)}
            except UsageError as error:
                raise UsageError(
                    f"{error.message}\nScores need each sample's condition. Name data that has them as "
                    "Evaluation.conditions, or --conditions."
                ) from error
        return self._conditions[key]

    def _scorer(
        self,
        shape: tuple[int, ...],
        device: torch.device,
        reference: Samples | None = None,
        arrays: ArrayInfo | None = None,
    ) -> Scorer:
        key = shape, _layout(arrays)
        if key not in self._scorers:  # only the last is kept, since the extractor is fitted to it
            reference = reference or self._reference(shape, shape[0] if is_image(shape) else None, arrays)
            self._scorers = {key: Scorer(reference, self.extractor, shape, self.reference_rows, device)}
        return self._scorers[key]

    def _reference(
        self, shape: tuple[int, ...], channels: int | None, arrays: ArrayInfo | None = None
    ) -> Samples:
        if self.reference is None:
            raise UsageError("Set Evaluation.reference to the real samples, or to their statistics.")
        if isinstance(self.reference, Samples):
            return self.reference
        size = shape[1] if is_image(shape) and shape[1] == shape[2] and not arrays else None
        channels = None if arrays else channels
        key = size, channels, _layout(arrays)
        if key not in self._references:  # opening a stream reads all of it
            self._references[key] = open_samples(self.reference, size, channels, self.samples, arrays)
        reference = self._references[key]
        require(
            arrays or not (reference.arrays and is_image(shape)),
            f"{reference.name} holds arrays in their own units, but the samples are images.",
        )
        return reference


def _layout(arrays: ArrayInfo | None) -> tuple[object, ...] | None:
    """All of `arrays` that decides how a reference is read."""
    return (arrays.columns, arrays.label_column) if arrays else None
