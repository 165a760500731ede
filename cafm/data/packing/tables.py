"""CSV and JSONL tables that give each image a caption, a label or both."""

import csv
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from cafm.data.records import TABLE_SUFFIXES
from cafm.data.samples import LABEL_NAMES, TEXT_NAMES
from cafm.utils.errors import UsageError, require

FILE_NAMES = ("file_name", "file", "image", "path", "image_path", "file_path", "image_file", "image_name")
COLUMNS = (
    "It needs a column file_name (or file, image, path), and one of caption (or text, prompt) "
    "and label (or class)."
)
NO_HEADER = f"has no image column, or no header. {COLUMNS}"
FENCE = re.compile(r"```\w*")  # around a table that was copied from a chat or a page

Cells = dict[str, Any]  # by the plain name of their column

log = logging.getLogger(__name__)


class TableRow(NamedTuple):
    """One row of a table, with the line on which it stands."""

    line: int
    file: str
    label: str | None
    text: str | None
    cells: Cells


def only_table(found: Sequence[Path]) -> Path:
    """Pick the one table to read among those of a folder."""
    tables = [path for path in found if path.suffix.lower() in TABLE_SUFFIXES]
    require(tables, f"{found[0]} cannot be read. Save it as .jsonl or .csv, or pack without it: --table none")
    require(len(tables) == 1, f"{found[0].parent} holds several tables. Choose one with --table.")
    return tables[0]


def lists_files(path: Path) -> bool:
    """Whether a table has a column of file names. If not, its rows may be samples themselves."""
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return True
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        return _find_header(file, FILE_NAMES, columns=2) is not None


def read_table(path: Path, described: bool = False) -> Iterator[TableRow]:
    """Yield the rows of a table of images. It must give captions or labels, unless `described` by fields."""
    for line, cells in read_cells(path, FILE_NAMES, NO_HEADER):
        name, label, text = (cell(cells, names) for names in (FILE_NAMES, LABEL_NAMES, TEXT_NAMES))
        require(isinstance(name, str), f"{path}, line {line}, names no file. {COLUMNS}")
        require(
            not any(isinstance(value, list | dict) for value in (label, text)),
            f"{path}, line {line}: a label or caption must be one value. Give each its own line.",
        )
        described = described or label is not None or text is not None
        label, text = (None if value is None else str(value) for value in (label, text))
        yield TableRow(line, name, label, text, cells)
    require(described, f"{path} has no captions or labels. {COLUMNS}")


def report_unused_columns(path: Path, fields: Sequence[str]) -> None:
    """Log the columns that give neither the file, the label, the caption nor one of the `fields`."""
    _, cells = next(read_cells(path, FILE_NAMES, NO_HEADER))
    used = [_column(cells, names) for names in (FILE_NAMES, LABEL_NAMES, TEXT_NAMES)]
    used += map(plain_name, fields)
    if unused := [name for name in cells if name and name not in used]:
        log.info("These columns of %s are not packed: %s.", path, ", ".join(unused))


def read_cells(
    path: Path, needed: Sequence[str], no_header: str, columns: int = 2
) -> Iterator[tuple[int, Cells]]:
    """Yield each row with its line. A CSV's header must have at least `columns`, and one of the `needed`."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            if path.suffix.lower() in (".jsonl", ".ndjson"):
                yield from _json_rows(file, path)
            elif found := _find_header(file, needed, columns):
                yield from _csv_rows(file, path, *found)
            else:
                raise UsageError(f"{path} {no_header}")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def cell(cells: Cells, names: Sequence[str]) -> Any:
    """Return the value in the first of these columns that the row has; None if it is empty."""
    column = _column(cells, names)
    value = cells[column] if column else None
    return (value.strip() or None) if isinstance(value, str) else value


def _column(cells: Cells, names: Sequence[str]) -> str | None:
    return next((key for key in map(plain_name, names) if key in cells), None)


def plain_name(name: str) -> str:
    """Normalize a column's name, so that "File Name", "file_name" and "filename" are one."""
    return re.sub(r"[\W_]", "", name).lower()


def _json_rows(file: IO[str], path: Path) -> Iterator[tuple[int, Cells]]:
    for line, text in enumerate(file, 1):
        if text.strip():
            try:
                cells = json.loads(text, parse_constant=lambda _: None).items()  # pandas writes NaN for none
                yield line, {plain_name(name): value for name, value in cells}
            except (json.JSONDecodeError, AttributeError, RecursionError):
                raise UsageError(f"{path}, line {line}, is not one JSON object.") from None


def _csv_rows(
    file: IO[str], path: Path, above: int, delimiter: str, header: list[str]
) -> Iterator[tuple[int, Cells]]:
    known = [name for name in header if name in map(plain_name, chain(FILE_NAMES, LABEL_NAMES, TEXT_NAMES))]
    require(len(set(known)) == len(known), f"{path} has two columns of the same name. Rename one.")
    reader = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        for cells in reader:
            line = above + reader.line_num
            require(
                not "".join(cells[len(header) :]).strip(),
                f"{path}, line {line}, has more cells than the header. Quote text that has {delimiter!r}.",
            )
            content = "".join(cells).strip()
            if content and not FENCE.fullmatch(content) and list(map(plain_name, cells)) != header:
                yield line, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise UsageError(f"{path}, line {above + reader.line_num}: {error}. Check its quotes.") from None


def _find_header(
    lines: Iterable[str], needed: Sequence[str], columns: int
) -> tuple[int, str, list[str]] | None:
    """Find the header's line, its delimiter and its columns. A title may precede it."""
    for number, line in enumerate(islice(lines, 20), 1):
        headers = {
            delimiter: [
                plain_name(name) for name in next(csv.reader([line[:10_000]], delimiter=delimiter), [])
            ]
            for delimiter in ",;\t|"
        }
        for delimiter, header in sorted(headers.items(), key=lambda entry: -len(entry[1])):
            if len(header) >= columns and any(plain_name(name) in header for name in needed):
                return number, delimiter, header
    return None
