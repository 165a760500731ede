"""Samples from any source of `cafm pack`, through the same reader, but without writing shards."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from cafm.core.contracts.data import ArrayInfo
from cafm.data.packing.classes import number_classes
from cafm.data.packing.items import Item, read_and_hash
from cafm.data.packing.options import Options
from cafm.data.packing.settle import settle
from cafm.data.packing.sources import is_number_table, open_source
from cafm.evaluation.cache import digest, digest_of_files
from cafm.evaluation.samples import SampleBatch, Samples
from cafm.parallel.share import Share
from cafm.utils.errors import Unreadable, UsageError, require
from cafm.utils.urls import shown

TABLE_OPTION = re.compile(r" --(columns|label-column|header|decimal)\b")


def reading_options(source: str, arrays: ArrayInfo | None) -> Options:
    """Return the options with which a source gives samples like `arrays`, or images if that is None."""
    if arrays is None:
        return Options()
    if not (arrays.columns and is_number_table(source, Options(columns=arrays.columns))):
        return Options(raw=True)
    named = arrays.columns[0].rstrip("0123456789") != "column_"
    return Options(columns=arrays.columns, label_column=arrays.label_column, header="yes" if named else None)


class ItemSamples(Samples):
    """The samples that `cafm pack SOURCE` would store with these options. One that cannot be read is an error."""

    cacheable = True

    def __init__(self, source: str, options: Options) -> None:
        self.source, self.name, self.options = source, shown(source), options
        self.scratch = TemporaryDirectory(prefix="cafm-")  # it is removed with this object
        try:
            opened = open_source(source, Path(os.devnull), Path(self.scratch.name), options)
            self.items = list(opened.items)
        except UsageError as error:
            if not TABLE_OPTION.search(error.message):
                raise
            advice = "These are options of `cafm pack`, whose shards can stand in for the table."
            raise type(error)(f"{error.message} {advice}") from None
        if os.path.isdir(source) and all(not item.start for item in self.items):  # noqa: PTH112
            self.items.sort(key=lambda item: item.name)  # a folder lists its files in any order
        require(self.items, f"{self.name} holds no samples.")
        if faulty := next((item for item in self.items if item.problem), None):
            raise self._unusable(faulty, faulty.problem)
        if opened.arrays:
            options = replace(options, size=None, channels=None)
        self.converter = settle(opened, self.items, options, 1, self.name)
        self.count, self.shape, self.arrays = len(self.items), self.converter.shape, self.converter.arrays
        if len(labels := [item.label for item in self.items if item.label is not None]) == self.count:
            self.class_names, numbers = number_classes(set(labels), None, opened.numbered, opened.class_names)
            self.labels = torch.tensor([numbers[label] for label in labels])

    def read(self, share: Share) -> Iterator[SampleBatch]:
        """Decode the share's samples."""
        for span in share.spans():
            rows = span or range(1)
            x = np.array(
                [self.values(row)[0] for row in rows], self.arrays.dtype if self.arrays else np.uint8
            )
            yield self._batch(torch.from_numpy(x), rows)

    def values(self, row: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Decode one sample and its fields."""
        item, contents = read_and_hash(self.items[row])
        try:
            if item.problem:
                raise Unreadable(item.problem)
            return self.converter.values(contents)
        except Unreadable as error:
            raise self._unusable(item, str(error)) from None

    def digest(self) -> str:
        """Compute a digest of the samples' bytes and of how they are read."""
        return self._digest

    @cached_property
    def _digest(self) -> str:
        files = {name for item in self.items for name in (item.file, *(part[0] for part in item.fields))}
        paths: Sequence[Path] = [Path(name) for name in sorted(files)]
        texts = digest(*(item.text for item in self.items))
        return digest(
            digest_of_files(paths), self.shape, self.count, self.labels, texts, self.converter.fields
        )

    def _unusable(self, item: Item, reason: str | None) -> UsageError:
        return UsageError(
            f"{self.name}: {item.name} cannot be used: {reason}. Remove it, or use the shards of `cafm pack`, "
            "which leaves it out."
        )
