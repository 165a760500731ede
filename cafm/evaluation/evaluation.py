"""`Evaluation`: one way of scoring, to be applied alike to every model that is compared."""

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
from cafm.evaluation.samples import GeneratedSamples, Samples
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
    """Scores models, or stored samples, against real data.

    In Python, build it with `cafm.make("Evaluation", reference=...)`. `score(model)` draws samples and
    `score_data(path)` reads them. Both return `Scores`, which `cafm.evaluation.table` compares.
    The reference's features are computed once, and cached on disk.

    reference: a source, built-in data, shards, a folder of images, or an `.npz` with images or statistics.
    samples: how many a model draws, and how many are taken from an endless source.
    metrics: by default, all of the extractor's that the reference allows.
    extractor: by default Inception for images, and Identity for anything else.
    seed: of the samples that a model draws.
    every: the steps between evaluations during training; by default there are none.
    best: the name of the score that ranks models; by default the first.
    batch: how many samples a rank draws at once.
    reference_rows: how many real samples KID, precision and recall use. FID and sFID use them all.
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
        """Refuse a reference or an extractor that does not suit this shape. Return the reference's name."""
        return self._scorer(shape, device).reference.name

    def reference_digest(self, shape: tuple[int, ...]) -> str:
        """Identify the reference by its content, as it is read for samples of this shape."""
        return self._reference(shape, shape[0] if is_image(shape) else None).digest()

    def prepare(self, model: Model) -> str:
        """Compute the reference's features now, so that a missing file stops a run at its start.

        Returns a digest of all that the scores depend on, apart from the model and its parts.
        """
        scorer, samples = self._for_model(model)
        metrics = [written(metric) + code_of(metric) for metric in scorer.metrics(samples, self.metrics)]
        return digest(scorer.key, model.protocol(), self.samples, self.seed, *metrics)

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
    ) -> Scores:
        """Score stored samples.

        what: a folder from `cafm sample`, or anything that `reference` may be.
        device: where the extractor runs.
        size: the side to which image files are cropped first.
        real: whether they are real data, whose scores may share a table with any model's. Samples from
            `cafm sample` never count as real.
        """
        device = torch.device(device)
        samples = open_samples(what, size, None, self.samples)
        shape = samples.shape or ((3, size, size) if size else ())
        require(not size or shape[1:] == (size, size), f"{samples.name} is packed, so it cannot be cropped.")
        reference = None
        if samples.statistics:
            reference, rows = self._reference(shape, channels=None), self.reference_rows
            if scores := compare_statistics(samples, reference, self.extractor, self.metrics, rows, device):
                return replace(scores, real=real)
        if shape not in self._scorers:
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
        scorer = self._scorer(model.sample_shape, model.device)
        return scorer, GeneratedSamples(
            model, self.samples, self.seed, self.batch, scorer.dtype == torch.uint8
        )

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
