"""CSV and JSONL tables that give each image a caption, a label or both."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from cafm.data.samples import LABEL_NAMES, TEXT_NAMES
from cafm.errors import UsageError, require

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
STEMS = ("metadata", "captions", "labels")  # a table of this name in the folder is used unasked
FILE_NAMES = ("file_name", "file", "image", "path", "image_path", "file_path", "image_file", "image_name")
COLUMNS = (
    "It needs a column file_name (or file, image, path), and one of caption (or text, prompt) "
    "and label (or class)."
)


class Row(NamedTuple):
    line: int
    file: str
    label: str | None
    text: str | None


def table_in(folder: Path) -> Path | None:
    tables = [path for stem in STEMS for suffix in SUFFIXES if (path := folder / (stem + suffix)).is_file()]
    require(len(tables) < 2, f"{folder} holds several tables. Choose one with --table.")
    return tables[0] if tables else None


def read_table(path: Path) -> Iterator[Row]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = _json_rows if path.suffix.lower() in (".jsonl", ".ndjson") else _csv_rows
            described = False
            for line, cells in rows(file, path):
                name, label, text = (_cell(cells, names) for names in (FILE_NAMES, LABEL_NAMES, TEXT_NAMES))
                require(isinstance(name, str), f"{path}, line {line}, names no file. {COLUMNS}")
                require(
                    not any(isinstance(value, list | dict) for value in (label, text)),
                    f"{path}, line {line}: a label or caption must be one value. Give each its own line.",
                )
                described = described or label is not None or text is not None
                yield Row(line, name, *(None if value is None else str(value) for value in (label, text)))
            require(described, f"{path} has no captions or labels. {COLUMNS}")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _cell(cells: dict[str, Any], names: Sequence[str]) -> Any:
    value = next((cells[key] for key in map(_plain, names) if key in cells), None)
    return value.strip() or None if isinstance(value, str) else value


def _plain(name: str) -> str:
    """So that "File Name", "file_name" and "filename" are one column."""
    return re.sub(r"[\W_]", "", name).lower()


def _json_rows(file: IO[str], path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, text in enumerate(file, 1):
        if text.strip():
            try:
                cells = json.loads(text, parse_constant=lambda _: None).items()  # pandas writes NaN for none
                yield line, {_plain(name): value for name, value in cells}
            except (json.JSONDecodeError, AttributeError, RecursionError):
                raise UsageError(f"{path}, line {line}, is not one JSON object.") from None


def _csv_rows(file: IO[str], path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    above, delimiter, header = _find_header(file, path)
    known = [name for name in header if name in map(_plain, chain(FILE_NAMES, LABEL_NAMES, TEXT_NAMES))]
    require(len(set(known)) == len(known), f"{path} has two columns of the same name. Rename one.")
    reader = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        for cells in reader:
            line = above + reader.line_num
            require(
                not any(cell.strip() for cell in cells[len(header) :]),
                f"{path}, line {line}, has more cells than the header. Quote text that has {delimiter!r}.",
            )
            if any(cell.strip() for cell in cells) and [_plain(cell) for cell in cells] != header:
                yield line, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise UsageError(f"{path}, line {above + reader.line_num}: {error}. Check its quotes.") from None


def _find_header(lines: Iterable[str], path: Path) -> tuple[int, str, list[str]]:
    """The first line that names a column of files, which also shows the delimiter. A title may precede it."""
    for number, line in enumerate(islice(lines, 20), 1):
        for delimiter in ",;\t|":
            header = [_plain(name) for name in next(csv.reader([line[:10_000]], delimiter=delimiter), [])]
            if len(header) > 1 and any(_plain(name) in header for name in FILE_NAMES):
                return number, delimiter, header
    raise UsageError(
        f"{path} has no image column, or no header. {COLUMNS} Points go in an .npy file of floats."
    )
