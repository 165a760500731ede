"""One way of scoring, to be applied alike to every model that is compared."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from cafm.core.contracts.data import Source
from cafm.core.contracts.evaluation import Extractor, Metric
from cafm.core.registry import settings, written
from cafm.evaluation.cache import digest
from cafm.evaluation.identity import code_of
from cafm.evaluation.samples import Generated, Samples
from cafm.evaluation.scorer import Scorer
from cafm.evaluation.scores import Scores
from cafm.evaluation.statistics import compare_statistics
from cafm.evaluation.stored import SampleLocation, open_samples
from cafm.models.model import Model
from cafm.parallel.share import from_every_rank
from cafm.utils.errors import UsageError, require
from cafm.utils.pictures import is_image

log = logging.getLogger(__name__)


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
        reference: str | Sequence[str] | Source | None = None,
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
        self._scorers: dict[tuple[int, ...], Scorer] = {}
        self._references: dict[tuple[int | None, int | None], Samples] = {}

    def check(self, shape: tuple[int, ...], device: torch.device) -> str:
        """Refuse a reference or an extractor that cannot score such samples. Gives the reference's name."""
        return self._scorer(shape, device).source.name

    def reference_digest(self, shape: tuple[int, ...]) -> str:
        """Identify the reference by its content, as it is read for samples of this shape."""
        return self._reference(shape, shape[0] if is_image(shape) else None).digest()

    def prepare(self, model: Model) -> str:
        """Do now what `score` does only once, so that a missing file stops a run at its start.

        The result is a digest of all that the scores depend on, apart from the model and its parts.
        """
        scorer, samples = self._for_model(model)
        metrics = [written(metric) + code_of(metric) for metric in scorer.metrics(samples, self.metrics)]
        return digest(scorer.key, model.protocol(), self.samples, self.seed, *metrics)

    def score(self, model: Model) -> Scores:
        """Under torch.distributed every rank calls this, and calls the network equally often."""
        scorer, samples = self._for_model(model)
        scores = scorer.score(samples, self.metrics, model.device)
        if self.every:
            self.as_loss(scores)  # a misspelt `best` fails at step 0
        if broken := sum(from_every_rank(samples.broken)):
            log.warning("%d of %d samples are not finite, so there are no scores.", broken, samples.count)
            return replace(scores, values=dict.fromkeys(scores.values, math.nan))
        return scores

    def score_data(
        self,
        what: SampleLocation,
        device: torch.device | str = "cpu",
        size: int | None = None,
        real: bool = True,
    ) -> Scores:
        """Stored samples, cropped to `size`. Scores of `real` data may share a table with any model's."""
        device = torch.device(device)
        samples = open_samples(what, size, None, self.samples)
        shape = samples.shape or ((3, size, size) if size else ())
        require(not size or shape[1:] == (size, size), f"{samples.name} is packed, so it cannot be cropped.")
        reference = self._reference(shape, channels=None) if samples.statistics else None
        if reference and (
            scores := compare_statistics(
                samples, reference, self.extractor, self.metrics, self.reference_rows, device
            )
        ):
            return replace(scores, real=real)
        if shape not in self._scorers:
            reference = reference or self._reference(shape, channels=None)
            if is_image(shape) and is_image(reference.shape) and shape[0] != reference.shape[0]:
                coloured = samples.count and samples.coloured
                if coloured or shape[0] == 1:  # as for the model that drew them
                    reference = self._reference(shape, shape[0])
                if not coloured and shape[0] != reference.shape[0]:  # grey either way, so nothing is lost
                    samples = open_samples(what, size, reference.shape[0], self.samples)
                    shape = samples.shape or reference.shape
        scores = self._scorer(shape, device, reference).score(samples, self.metrics, device)
        return replace(scores, real=real and samples.protocol is None)

    def as_loss(self, scores: Scores) -> float:
        """What ranks models: the score `best`, turned so that lower is better. NaN ranks last."""
        return scores.as_loss(self.best or next(iter(scores.values)))

    def _for_model(self, model: Model) -> tuple[Scorer, Generated]:
        require(
            isinstance(model, Model),
            f"`score` takes a model, as from cafm.load(RUN), not a {type(model).__name__}. "
            "For stored samples, use `score_data`.",
        )
        scorer = self._scorer(model.sample_shape, model.device)
        return scorer, Generated(model, self.samples, self.seed, self.batch, scorer.dtype == torch.uint8)

    def _scorer(
        self, shape: tuple[int, ...], device: torch.device, reference: Samples | None = None
    ) -> Scorer:
        if shape not in self._scorers:  # only the last is kept, since the extractor is fitted to it
            reference = reference or self._reference(shape, shape[0] if is_image(shape) else None)
            self._scorers = {shape: Scorer(reference, self.extractor, shape, self.reference_rows, device)}
        return self._scorers[shape]

    def _reference(self, shape: tuple[int, ...], channels: int | None) -> Samples:
        if self.reference is None:
            raise UsageError("Set Evaluation.reference to the real samples, or to their statistics.")
        size = shape[1] if is_image(shape) and shape[1] == shape[2] else None
        if (size, channels) not in self._references:  # opening a stream reads all of it
            self._references[size, channels] = open_samples(self.reference, size, channels, self.samples)
        return self._references[size, channels]
