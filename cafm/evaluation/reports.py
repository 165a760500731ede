"""What the reports of sweeps and studies share: files that are ours, and users' text that stays text."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from cafm.utils.owned_files import WrittenFiles

PLAIN_TEXT: dict[str, Any] = {
    "parse_math": False,
    "usetex": False,
}  # for matplotlib, which reads $…$ as a formula


def report_files(folder: Path, kind: str, names: Iterable[str], begun: bool) -> WrittenFiles:
    """Without a list of them, reports are known by how they begin, in a folder whose work has `begun`."""

    def looks_ours(path: Path) -> bool:
        with path.open("rb") as file:
            start = file.read(200)
        return begun and (
            b"Matplotlib" in start if path.suffix == ".png" else start[:4] in (b"run,", b"run ")
        )

    return WrittenFiles(folder, kind, names, looks_ours)


def spreadsheet(rows: Iterable[Iterable[Any]]) -> bytes:
    """CSV in which text that a spreadsheet would run as a formula begins with an apostrophe."""

    def cell(value: Any) -> Any:
        runs = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if runs else value

    sheet = io.StringIO()
    csv.writer(sheet, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return sheet.getvalue().encode(errors="backslashreplace")


def add_legend(owner: Any, lines: Mapping[str, Any], **options: Any) -> None:
    """Give a figure or axes a legend. Matplotlib would leave out names that begin with an underscore."""
    legend = owner.legend(list(lines.values()), ["name"] * len(lines), **options)
    for text, name in zip(legend.get_texts(), lines, strict=True):
        text.set(text=name, **PLAIN_TEXT)


def as_png(figure: Any, dpi: int) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png", dpi=dpi)
    return file.getvalue()
