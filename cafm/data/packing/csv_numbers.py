"""A CSV of numbers as the source of a pack: each row is one sample."""

import logging
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np

from cafm.core.contracts.data import ArrayInfo
from cafm.data.packing.csv_layout import CsvLayout, find_layout, typed_text
from cafm.data.packing.fields import FieldFinder
from cafm.data.packing.items import Item, ItemSource
from cafm.data.packing.numerals import Mark, parse_number, parse_numbers
from cafm.data.packing.options import Options
from cafm.data.packing.tables import plain_name
from cafm.data.ranges import Scaling
from cafm.data.samples import LABEL_NAMES
from cafm.utils.errors import UsageError, abridged, require, suggest

MARKS: dict[str, Mark] = {"point": ".", "comma": ","}
ROW_NUMBERS = re.compile(r"|Unnamed: 0(\.\d+)?")  # pandas adds one such column each time it saves

log = logging.getLogger(__name__)


def open_numbers(path: Path, scratch: Path, options: Options, finder: FieldFinder) -> ItemSource:
    """Open a table whose columns are numbers, apart from one of classes and any that are not asked for."""
    layout = find_layout(path, None if options.header is None else options.header == "yes")
    table = NumberTable(layout, options, finder)
    label = None if table.label is None else layout.names[table.label]
    columns = tuple(layout.names[place] for place in table.places)
    before = sum(place < (table.label or 0) for place in table.places)
    return ItemSource(
        table.items(scratch / "rows"),
        _decode_row,
        (len(columns),),
        scaling=Scaling(),
        arrays=ArrayInfo(columns=columns, label_column=label, label_place=before),
    )


class NumberTable:
    """Chooses a table's columns, and reads their numbers."""

    def __init__(self, layout: CsvLayout, options: Options, finder: FieldFinder) -> None:
        self.layout, self.path, self.names, self.finder = layout, layout.path, layout.names, finder
        self.further = [self._place(request.member) for request in finder.requests]
        chosen = [self._place(name) for name in options.columns or ()]
        self.label, self.guessed = None, options.label_column is None
        if options.label_column not in (None, "none"):
            self.label = self._place(options.label_column)
        elif self.guessed:
            usual = [
                p for p, name in enumerate(self.names) if plain_name(name) in map(plain_name, LABEL_NAMES)
            ]
            self.label = next((place for place in usual if place not in chosen + self.further), None)
        numbering = range(len(list(takewhile(ROW_NUMBERS.fullmatch, self.names))))
        others = [p for p in range(len(self.names)) if p not in (*numbering, self.label, *self.further)]
        self.places = chosen or others
        self._check_names()
        if numbering and not chosen:
            which = "column" if len(numbering) == 1 else f"{len(numbering)} columns"
            log.info("Leaving out the first %s of %s, as row numbers without a name.", which, self.path)
        self.mark = MARKS.get(options.decimal or "") or layout.decimal_mark(self.places + self.further)

    def items(self, file: Path) -> Iterator[Item]:
        """Yield an item for each row, whose numbers are written to `file` as float64."""
        count, places = len(self.places), self.places + self.further
        rows = 0
        with file.open("wb") as copy:
            for rows, (line, cells) in enumerate(self.layout.rows(), 1):
                numbers = parse_numbers([cells[place] for place in places], self.mark)
                if None in numbers:
                    raise self._not_a_number(line, cells, places[numbers.index(None)])
                start, size = copy.tell(), copy.write(array("d", numbers[:count]))  # type: ignore[type-var]
                parts = [self.finder.inline(np.array(number, np.float32)) for number in numbers[count:]]
                yield Item(f"row {rows}", str(file), start, size, self._label(line, cells), fields=parts)
        require(rows, f"{self.path} has a header, but no rows.")
        values = np.memmap(file, np.float64, "r", shape=(rows, count))
        if rows > 3 and values[-1].any() and np.allclose(values[:-1].sum(0), values[-1], rtol=1e-4, atol=0):
            raise UsageError(f"{self.path}, line {line}, is the total of the rows above it. Remove it.")

    def _place(self, name: str) -> int:
        for same in (str.__eq__, lambda ours, theirs: plain_name(ours) == plain_name(theirs) != ""):
            if found := [place for place, known in enumerate(self.names) if same(known, typed_text(name))]:
                require(len(found) == 1, f"{self.path} has two columns named {name!r}. Rename one.")
                return found[0]
        raise UsageError(
            f"{self.path} has no column {name!r}.{suggest(name, self.names)} It has: {abridged(self.names, 12)}."
        )

    def _check_names(self) -> None:
        used = [*self.places, *self.further, *([] if self.label is None else [self.label])]
        require(self.places, f"{self.path} has no column of numbers besides its classes.")
        require(len(set(used)) == len(used), f"A column of {self.path} is asked for twice.")
        for place in used:
            require(
                self.names[place], f"Column {place + 1} of {self.path} has no name. Name it, or remove it."
            )
        name, count = Counter(self.names[place] for place in used).most_common(1)[0]
        require(count == 1, f"{self.path} has two columns named {name!r}. Rename one.")

    def _label(self, line: int, cells: Sequence[str]) -> str | None:
        if self.label is None:
            return None
        label, name = typed_text(cells[self.label]), self.names[self.label]
        number = parse_number(label, self.mark)
        if not label:
            raise UsageError(f"{self.path}, line {line}: the class in the column {name!r} is missing.")
        if number is not None and not number.is_integer() and self.guessed:
            raise UsageError(
                f"{self.path}, line {line}: the column {name!r} is taken for classes, but holds {label}. "
                "To learn it as a number, add --label-column none."
            )
        return label if number is None or not number.is_integer() else str(int(number))

    def _not_a_number(self, line: int, cells: Sequence[str], place: int) -> UsageError:
        cell, where = cells[place].strip(), f"{self.path}, line {line}, column {self.names[place]!r}"
        if not cell:
            return UsageError(
                f"{where}, is empty. Fill it in, remove the row, or choose others with --columns."
            )
        if parse_number(cell, "," if self.mark == "." else ".") is not None:
            return UsageError(f"{where}: {cell} does not fit the decimal mark {self.mark!r} of the others.")
        return UsageError(
            f"{where}: {cell[:40]!r} is not a number. Correct it, choose other columns with --columns, "
            "or name a column of classes with --label-column."
        )


def _decode_row(data: bytes, scaling: Scaling) -> np.ndarray:
    return np.frombuffer(data, np.float64)
