"""A part of a run's own data, as the reference that it is scored against."""

from collections.abc import Iterator
from contextlib import closing
from functools import cached_property

import torch
from tensordict import TensorDict
from torch import Tensor

from cafm.core.contracts.data import AnyCondition, Cursor
from cafm.core.contracts.options import ConditionerOptions, SourceOptions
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
SEARCHED = 200  # how many times `count` samples are read, at most, to find those of the model's aspect ratio


def score_on_data(evaluation: Evaluation, data: Data) -> None:
    """Give an evaluation a part of the data as its reference, unless it has one, and as its source of captions."""
    part = DataPart(data, min(evaluation.reference_rows, REFERENCES_PER_SAMPLE * evaluation.samples))
    needs_captions = ConditionerOptions(data.conditioner).takes_prompts and not data.conditioner.classes
    if not evaluation.reference or needs_captions:
        evaluation.own_conditions = part.conditions
    evaluation.reference = evaluation.reference or part


class DataPart(Samples):
    """The first `count` samples of the data, decoded if they are latents, and the conditions that they have.

    Of several aspect ratios, it takes the one that the model draws. Every rank reads all, and keeps its share.
    """

    batch = READ_AT_ONCE

    def __init__(self, data: Data, count: int) -> None:
        self.data, self.shape, self.arrays = data, tuple(data.info.shape), data.arrays
        self.wanted = min(count, data.info.count or count)
        self.name = f"a part of {SourceOptions(data.source).name or type(data.source).__name__}"
        self.labelled, self.class_names = bool(data.info.classes), data.info.class_names

    @property
    def count(self) -> int:  # type: ignore[override]
        """How many samples it has."""
        return len(self._survey[0])

    def conditions(self, count: int) -> list[AnyCondition]:
        """Return `count` conditions: the classes, captions and fields of its samples, repeated if need be."""
        found = self._survey[0]
        return [found[i % len(found)] for i in range(count)]

    def digest(self) -> str:
        """Identify the samples by their content."""
        return self._survey[1]

    def read(self, share: Share) -> Iterator[SampleBatch]:
        """Yield the share's samples, as a perfect model would draw them."""
        rows = enumerate(batch[i : i + 1] for batch in self._batches() for i in range(len(batch)))
        chosen: list[TensorDict] = []
        for span in share.spans():
            if span:
                chosen = [next(row for n, row in rows if n == index) for index in span]
            chosen = chosen or [next(rows)[1]]
            fields = torch.cat([row.select("x", "label", strict=False) for row in chosen])  # type: ignore[misc]
            yield SampleBatch(self._as_drawn(fields), fields.get("label", None))  # type: ignore[arg-type, attr-defined]

    @cached_property
    def _survey(self) -> tuple[list[AnyCondition], str]:
        """Read the samples once, for their conditions and a digest."""
        conditioner, content = self.data.conditioner, ""
        options = ConditionerOptions(conditioner)
        key = "label" if conditioner.classes else "text" if options.takes_prompts else ""
        conditions: list[AnyCondition] = []
        for batch in self._batches():
            content = digest(content, batch["x"], batch.get("label", None))
            if options.fields:
                conditions += with_fields(conditioner, None, batch)
            else:
                conditions += listed(batch[key]) if key in batch.keys() else conditioner.examples(len(batch))  # noqa: SIM118
        require(len(conditions) > 4, f"{self.name} is too small to score against. Set REFERENCE.")
        return conditions, content

    def _batches(self) -> Iterator[TensorDict]:
        missing = self.wanted
        with closing(self.data.source.batches(Cursor(seed=0, batch=READ_AT_ONCE))) as batches:
            for _ in range(SEARCHED * self.wanted // READ_AT_ONCE):
                if self._has_usual_shape(batch := next(batches)):
                    yield batch[:missing]
                    if (missing := missing - len(batch)) <= 0:
                        return

    def _has_usual_shape(self, batch: TensorDict) -> bool:
        sides = tuple(batch["x"].shape[-2:])
        return not self.data.info.buckets or sides in (self.shape[-2:], self.data.shape[-2:])

    @torch.no_grad()
    def _as_drawn(self, fields: TensorDict) -> Tensor:
        data = self.data
        if not (data.info.codec or data.latents):
            return fields["x"]
        device = default_device()
        with seeded(device, "real"):
            decoded = data.codec.decode(data.encode(fields, device)).cpu()
        return to_bytes(decoded) if data.has_images else decoded
