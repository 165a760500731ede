"""Finds how a CSV of numbers is laid out: its delimiter, its header and its decimal mark."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

from cafm.data.packing.classes import MISSING
from cafm.data.packing.numerals import Mark, readings
from cafm.data.packing.tables import FENCE
from cafm.data.text import plain_text
from cafm.utils.errors import UsageError, counted, require

DELIMITERS = ",;\t|"
PROBED_ROWS = 50
ESCAPED_FORMULA = re.compile(r"^'(?=\s*[=+\-@])")  # as `cafm sample` writes such text

Row = tuple[int, list[str]]  # a line's number, and its cells up to the last that is not empty

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CsvLayout:
    """Where a table's rows are, and what its columns are called."""

    path: Path
    delimiter: str
    names: list[str]  # column_1, column_2… if there is no header
    header: list[str] | None  # as it is written
    first_line: int  # that may hold data

    def rows(self) -> Iterator[Row]:
        """Yield the rows of data, each with a cell for every column."""
        for line, cells in _rows(self.path, self.delimiter):
            if line < self.first_line:
                continue
            if cells == self.header:  # joined files repeat their header
                require(
                    not all(map(readings, cells)),
                    f"{self.path}, line {line}, equals the header, but may be data. Give the columns names "
                    "that are no numbers. If the first row is data too, add --header no.",
                )
                continue
            if len(cells) > len(self.names):
                raise UsageError(
                    f"{self.path}, line {line}, has {len(cells)} cells, but there are "
                    f"{counted(len(self.names), 'column')}. Quote any cell that has {self.delimiter!r} in it."
                )
            yield line, cells + [""] * (len(self.names) - len(cells))

    def decimal_mark(self, places: Sequence[int]) -> Mark:
        """Find the mark from the first cell of these columns that allows only one. Refuse to guess."""
        doubt = None
        for line, cells in self.rows():
            for cell in (cells[place] for place in places if "." in cells[place] or "," in cells[place]):
                found = readings(cell)
                if len(found) == 1:
                    return next(iter(found))
                if found and ("," in cell or self.delimiter == ";"):
                    doubt = doubt or (line, cell.strip(), found)
        if doubt:
            line, cell, found = doubt
            raise UsageError(
                f"{self.path}, line {line}: {cell} may mean {min(found.values(), key=abs):g} or "
                f"{max(found.values(), key=abs):g}. Name the decimal mark: --decimal point or --decimal comma."
            )
        return "."


def find_layout(path: Path, has_header: bool | None) -> CsvLayout:
    """Look at the start of a file. `has_header` is None to tell that from the first row."""
    delimiter = max(DELIMITERS, key=lambda each: _fit(path, each))
    rows = list(islice(_rows(path, delimiter), PROBED_ROWS))
    require(rows, f"{path} is empty.")
    widths = Counter(len(cells) for _, cells in rows if any(map(readings, cells)))
    require(widths, f"{path} has no rows of numbers that are separated by commas, semicolons or tabs.")
    width = max(widths, key=lambda each: (widths[each], each))
    require(
        width > 1 or not all(readings(cells[0]) and " " in cells[0].strip() for _, cells in rows),
        f"{path} seems to have spaces between its cells. Separate them by commas, semicolons or tabs.",
    )
    start = next(place for place, (_, cells) in enumerate(rows) if len(cells) >= width)
    (line, first), below = rows[start], [cells for _, cells in rows[start + 1 :]]
    if has_header is None:
        has_header = _is_header(first, below, f"{path}, line {line},")
    for above, cells in rows[:start]:
        is_title = has_header and sum(map(bool, cells)) <= 2 and not readings(cells[0])
        require(
            is_title or cells[0].startswith(("#", "sep=")),
            f"{path}, line {above}, has {counted(len(cells), 'cell')}, but the rows below it have {width}. "
            "Give each column a name there, or remove the line.",
        )
    if not has_header:
        log.info("%s has no header, so its columns are called column_1 to column_%d.", path, width)
        return CsvLayout(path, delimiter, [f"column_{n + 1}" for n in range(width)], None, line)
    names = [typed_text(cell) for cell in [first[0].removeprefix("# "), *first[1:]]]  # np.savetxt adds "# "
    return CsvLayout(path, delimiter, names, first, line + 1)


def typed_text(cell: str) -> str:
    """Return a name or a label without the apostrophe that keeps it from being a formula."""
    return ESCAPED_FORMULA.sub("", plain_text(cell))


def _rows(path: Path, delimiter: str) -> Iterator[Row]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            for cells in reader:
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells and not (len(cells) == 1 and FENCE.fullmatch(cells[0])):
                    yield reader.line_num, cells
        except UnicodeDecodeError:
            raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except csv.Error as error:
            raise UsageError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from None


def _fit(path: Path, delimiter: str) -> tuple[float, bool]:
    """Rate a delimiter by the share of the characters that it puts into numbers, and then by even rows."""
    rows = []
    with suppress(UsageError):  # quotes make no sense with the wrong delimiter
        for _, row in islice(_rows(path, delimiter), PROBED_ROWS):
            rows.append(row[:1000])
    cells = [cell for row in rows for cell in row]
    if len(cells) == len(rows) and rows and "," in rows[0][0]:
        return 0, False  # only a header without a comma tells one column with decimal commas from two
    in_numbers = sum(len(cell) + 1 for cell in cells if readings(cell))
    return in_numbers / max(1, sum(len(cell) + 1 for cell in cells)), len(set(map(len, rows))) == 1


def _is_header(first: Sequence[str], below: Sequence[Sequence[str]], where: str) -> bool:
    """Tell a header from a row of data. A header may have numbers, such as years, which then increase."""
    numbers = [min(found.values()) for found in map(readings, first) if found]
    counting = [cell.strip() for cell in first if cell] == _counting(numbers)
    if not numbers or (counting and len(first) > 1):
        return True
    increasing = _increase(numbers)
    names_a_column = any(
        not readings(cell) and cell.strip().lower() not in MISSING and readings(row[place])
        for row in below[:1]
        for place, cell in enumerate(first[: len(row)])
    )
    if names_a_column:
        require(increasing, f"{where} mixes names and numbers. Say what it is: --header yes or --header no.")
        return True
    usual = any(_increase([min(f.values()) for f in map(readings, row) if f]) for row in below[:3])
    telling = len(numbers) >= 6 or (len(numbers) >= 2 and all(number.is_integer() for number in numbers))
    lone_zero = counting and any(below) and not any(cell.strip().isdecimal() for row in below for cell in row)
    require(
        not lone_zero and (usual or not (increasing and telling)),
        f"{where} may be a header of numbers, or data. Say which: --header yes or --header no.",
    )
    return False


def _counting(numbers: Sequence[float]) -> list[str]:
    """The header that pandas gives to columns without names."""
    return [str(place) for place in range(len(numbers))]


def _increase(numbers: Sequence[float]) -> bool:
    return all(first < second for first, second in pairwise(numbers))
