"""A part of a run's own data, as the reference that it is scored against."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property

import torch
from tensordict import TensorDict
from torch import Tensor

from cafm.core.contracts.data import AnyCondition, Cursor
from cafm.core.contracts.options import ConditionerOptions, SourceOptions
from cafm.data.buckets import nearest
from cafm.evaluation import Evaluation
from cafm.evaluation.cache import digest
from cafm.evaluation.samples import SampleBatch, Samples
from cafm.models.conditions import listed, with_fields
from cafm.parallel.share import Share
from cafm.parallel.world import default_device
from cafm.training.data import Data
from cafm.utils.errors import require
from cafm.utils.pictures import to_bytes
from cafm.utils.randomness import seeded

REFERENCES_PER_SAMPLE = 4
READ_AT_ONCE = 16
LEAST_SAMPLES = 5  # that the nearest neighbours of precision and recall need


def score_on_data(evaluation: Evaluation, data: Data) -> None:
    """Give an evaluation a part of the data as its reference, unless it has one, and as its source of captions."""
    part = DataPart(data, min(evaluation.reference_rows, REFERENCES_PER_SAMPLE * evaluation.samples))
    options = ConditionerOptions(data.conditioner)
    # With fields, the conditions come from the reference.
    needs_captions = options.takes_prompts and not (data.conditioner.classes or options.fields)
    if not evaluation.reference or needs_captions:
        evaluation.own_conditions = part.conditions
    evaluation.reference = evaluation.reference or part


@dataclass
class _Group:
    """The samples of one shape that have been read."""

    conditions: list[AnyCondition] = field(default_factory=list)
    digest: str = ""


class DataPart(Samples):
    """The first `count` samples of the data, decoded if they are latents, and the conditions that they have.

    Of several aspect ratios, it takes the commonest. Every rank reads all, and keeps its share.
    """

    batch = READ_AT_ONCE

    def __init__(self, data: Data, count: int) -> None:
        self.data, self.arrays = data, data.arrays
        self.wanted = min(count, data.info.count or count)
        self.name = f"a part of {SourceOptions(data.source).name or type(data.source).__name__}"
        self.labelled, self.class_names = bool(data.info.classes), data.info.class_names

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        """The shape of one decoded sample."""
        info = self.data.info
        if not info.buckets:
            return tuple(info.shape)
        return (info.shape[0], *info.buckets[int(nearest(info.buckets, *self._survey[0][-2:]))])

    @property
    def count(self) -> int:  # type: ignore[override]
        """How many samples it has."""
        count = len(self._survey[1].conditions)
        which = " of one shape" if self.data.info.buckets else ""
        require(
            count >= LEAST_SAMPLES,
            f"Scores need {LEAST_SAMPLES} real samples{which}, but DATA has {count}. Add more, or set REFERENCE.",
        )
        return count

    def conditions(self, count: int) -> list[AnyCondition]:
        """Return `count` conditions: the classes, captions and fields of its samples, repeated if need be."""
        found = self._survey[1].conditions
        return [found[i % len(found)] for i in range(count)]

    def digest(self) -> str:
        """Identify the samples by their content."""
        return self._survey[1].digest

    def read(self, share: Share) -> Iterator[SampleBatch]:
        """Yield the share's samples, as a perfect model would draw them."""
        batches = (batch for batch in self._batches() if batch["x"].shape[1:] == self._survey[0])
        rows = enumerate(batch[i : i + 1] for batch in batches for i in range(len(batch)))
        chosen: list[TensorDict] = []
        for span in share.spans():
            if span:
                chosen = [next(row for n, row in rows if n == index) for index in span]
            chosen = chosen or [next(rows)[1]]
            fields = torch.cat([row.select("x", "label", strict=False) for row in chosen])  # type: ignore[misc]
            yield SampleBatch(self._as_drawn(fields), fields.get("label", None))  # type: ignore[arg-type, attr-defined]

    @cached_property
    def _survey(self) -> tuple[tuple[int, ...], _Group]:
        """Read the samples once, and return the commonest shape in which they are stored, with its samples."""
        groups: dict[tuple[int, ...], _Group] = defaultdict(_Group)
        for batch in self._batches():
            group = groups[tuple(batch["x"].shape[1:])]
            part = batch[: self.wanted - len(group.conditions)]
            group.digest = digest(group.digest, part["x"], part.get("label", None))
            group.conditions += self._conditions_of(part)
            if len(group.conditions) == self.wanted:
                break
        return max(groups.items(), key=lambda item: len(item[1].conditions))

    def _conditions_of(self, batch: TensorDict) -> Sequence[AnyCondition]:
        conditioner = self.data.conditioner
        options = ConditionerOptions(conditioner)
        if options.fields:
            return with_fields(conditioner, None, batch)
        key = "label" if conditioner.classes else "text" if options.takes_prompts else ""
        return listed(batch[key]) if key in batch.keys() else conditioner.examples(len(batch))  # noqa: SIM118

    def _batches(self) -> Iterator[TensorDict]:
        """Read one epoch, if the data has any."""
        info = self.data.info
        size = 1 if info.buckets else READ_AT_ONCE  # a small bucket would fill a batch with repeats
        with closing(self.data.source.batches(Cursor(seed=0, batch=size))) as batches:
            for _ in range(math.ceil(info.count / size)) if info.count else itertools.count():
                yield next(batches)

    @torch.no_grad()
    def _as_drawn(self, fields: TensorDict) -> Tensor:
        data = self.data
        if not (data.info.codec or data.latents):
            return fields["x"]
        device = default_device()
        with seeded(device, "real"):
            decoded = data.codec.decode(data.encode(fields, device)).cpu()
        return to_bytes(decoded) if data.has_images else decoded
