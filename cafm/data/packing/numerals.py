"""Numbers as people and spreadsheets write them, with either decimal mark and with grouped thousands."""

import math
import re
from collections.abc import Sequence
from typing import Literal

Mark = Literal[".", ","]

TYPOGRAPHY = str.maketrans({"−": "-", "\u00a0": " ", "\u202f": " ", "’": "'", "\ufeff": None})


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{other} ']\d{{3}})+"
    return re.compile(rf"[+-]?(?:(?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?")


PATTERNS: dict[Mark, re.Pattern[str]] = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def parse_number(cell: str, mark: Mark) -> float | None:
    """Read a finite number that has this decimal mark. Return None for anything else."""
    text = cell.translate(TYPOGRAPHY).strip()
    if not PATTERNS[mark].fullmatch(text):
        return None
    number = float(re.sub("[, ']" if mark == "." else "[. ']", "", text).replace(",", "."))
    return number if math.isfinite(number) else None


def parse_numbers(cells: Sequence[str], mark: Mark) -> Sequence[float | None]:
    """Apply `parse_number` to each cell, quickly where all are plain."""
    if mark == "." and "_" not in "".join(cells):  # Python would read 1_000
        try:
            if math.isfinite(sum(numbers := list(map(float, cells)))):
                return numbers
        except ValueError:
            pass
    return [parse_number(cell, mark) for cell in cells]


def readings(cell: str) -> dict[Mark, float]:
    """Return the number that a cell means under each decimal mark that fits it. 1,234 has two readings."""
    return {mark: number for mark in PATTERNS if (number := parse_number(cell, mark)) is not None}
