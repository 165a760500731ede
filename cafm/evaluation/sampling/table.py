"""A job's samples as a CSV with the header of the table that the model was trained on."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from cafm.core.contracts.data import AnyCondition, ArrayInfo
from cafm.evaluation.reports import as_cell
from cafm.evaluation.sampling.record import TABLE, SamplingRecord
from cafm.evaluation.sampling.stores import ArchiveStore
from cafm.utils.files import replacing

WHOLE_NUMBER = re.compile(r"-?[0-9]+")


class TableStore(ArchiveStore):
    """Keeps parts as `ArchiveStore` does, and joins them into `samples.csv`.

    Each row also states its condition: its class, and those of `fields` that are one number.
    """

    def __init__(
        self,
        folder: Path,
        record: SamplingRecord,
        arrays: ArrayInfo,
        conditions: Sequence[AnyCondition],
        fields: Sequence[str],
    ) -> None:
        super().__init__(folder, record)
        self.result, self.arrays, self.conditions, self.fields = folder / TABLE, arrays, conditions, fields

    def finish(self) -> None:
        """Write the table."""
        header = [*table_columns(self.arrays, len(self._reader()(0))), *self.fields]
        place = self.arrays.label_place if self.arrays.label_column else len(header)
        if self.record.labels:
            header.insert(place, self.arrays.label_column or "label")
        # Without a byte-order mark, Excel would misread accents.
        encoding = "utf-8" if "".join([*header, *self.record.class_names]).isascii() else "utf-8-sig"
        with replacing(self.result) as partial, partial.open("w", encoding=encoding, newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(map(as_cell, header))
            writer.writerows(self._rows(place))

    def _rows(self, label_place: int) -> Iterator[list[str]]:
        read, labels, names = self._reader(), self.record.labels, self.record.class_names
        whole = set(self.arrays.whole)
        for index in range(self.record.count):
            cells = [f"{x:.0f}" if place in whole else str(x) for place, x in enumerate(read(index))]
            if self.fields:
                condition = self.conditions[index]
                cells += [str(np.asarray(condition[name])) for name in self.fields]  # type: ignore[index]
            if labels:
                name = names[labels[index]] if names else str(labels[index])
                cells.insert(label_place, name if WHOLE_NUMBER.fullmatch(name) else as_cell(name))
            yield cells

    def _is_whole_result(self) -> bool:
        with self.result.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            rows = sum(1 for _ in csv.reader(file))
        with self.result.open("rb") as file:
            return rows == self.record.count + 1 and file.seek(-1, 2) > 0 and file.read() == b"\n"


def table_columns(arrays: ArrayInfo, count: int) -> Sequence[str]:
    """Return a table's header, or names for the `count` values of vectors that had none."""
    return arrays.columns or [f"column_{place + 1}" for place in range(count)]
