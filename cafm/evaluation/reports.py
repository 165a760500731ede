"""Tables, spreadsheets and plots of named numbers. A user's text stays plain text in all of them."""

import csv
import io
import math
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from PIL import Image

from cafm.utils.errors import UsageError
from cafm.utils.files import remove_partial_files
from cafm.utils.owned_files import WrittenFiles

Numbers = Mapping[str, float]  # of one run, by name
Curve = tuple[str, Sequence[tuple[float, Sequence[Numbers]]]]  # a name, and at each x the numbers of its runs

MAX_BYTES = 1 << 24  # of a JSON file of results
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # matplotlib reads $…$ as a formula


@dataclass
class Row:
    """One line of a table: the numbers of a run, or of several seeds, between other cells.

    `labels` stand left of the numbers and `notes` right of them. Their keys are the columns' headings.
    """

    labels: Mapping[str, Any]
    runs: Sequence[Numbers]
    notes: Mapping[str, Any] = field(default_factory=dict)


def text_table(rows: Sequence[Row], counts: Collection[str] = ()) -> str:
    """Format rows as aligned text. The numbers named in `counts` come last, and have no decimals."""

    def summarize(name: str, values: list[float]) -> str:
        return f"{fmean(values):,.0f}" if name in counts else _mean_and_std(values)

    return aligned([list(map(str, line)) for line in _cells(rows, summarize, counts)])


def spreadsheet(rows: Sequence[Row], counts: Collection[str] = ()) -> bytes:
    """Format rows of one run each as CSV. Text that would run as a formula gets a leading apostrophe."""
    lines = _cells(rows, lambda _, values: values[0], counts)
    csv.writer(sheet := io.StringIO(), lineterminator="\n").writerows(map(as_cell, line) for line in lines)
    return sheet.getvalue().encode(errors="backslashreplace")


def as_cell(value: Any) -> Any:
    """Keep text from running as a formula in a spreadsheet, by a leading apostrophe."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Format rows, which all have the same keys, as a Markdown table."""
    lines = [
        list(rows[0]),
        *([re.sub(r"[\\|<*[`]", r"\\\g<0>", cell) for cell in row.values()] for row in rows),
    ]
    widths = _widths(lines)
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def aligned(lines: list[list[str]]) -> str:
    """Join cells into lines of text, with the first column aligned left and the others right."""
    first, *widths = _widths(lines)
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in lines
    )


def as_text(value: float) -> str:
    """Format a number with two decimals or, below 1, with three significant digits."""
    return f"{value:.2f}" if abs(value) >= 1 else f"{value:#.3g}"


def keys_of(mappings: Iterable[Iterable[str]]) -> list[str]:
    """List the keys of all mappings, in the order in which they first appear."""
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def plot_curves(curves: Sequence[Curve], titles: Mapping[str, str], xlabel: str, caption: str = "") -> bytes:
    """Draw a PNG file with a panel for each number that `titles` names.

    A curve goes through the mean of its runs, with bars for their range. Curves of one name share a colour.
    """
    colors = {name: f"C{index}" for index, name in enumerate(dict(curves))}
    legend_width = 0.6 + 0.07 * max(map(len, colors))
    figure, panels = _panels(len(titles), min(len(titles), 3), width=4.2, height=3.2, margin=legend_width)
    legend = {}
    for axes, (number, title) in zip(panels, titles.items(), strict=True):
        axes.set_title(title, **PLAIN_TEXT)
        axes.set(xlabel=xlabel, yscale="log" if number.endswith("gradient_norm") else "linear")
        axes.grid(alpha=0.3)
        for name, points in curves:
            if found := [(x, values) for x, runs in points if (values := _values(runs, number))]:
                xs, ys = zip(*found, strict=True)
                marker = "." if len(xs) < 20 else ""
                (legend[name],) = axes.plot(xs, list(map(fmean, ys)), marker=marker, color=colors[name], lw=1)
                if max(map(len, ys)) > 1:
                    axes.vlines(xs, list(map(min, ys)), list(map(max, ys)), color=colors[name])
    # The names are set afterwards, because matplotlib leaves out those that begin with an underscore.
    box = figure.legend(legend.values(), ["name"] * len(legend), loc="outside right upper", fontsize="small")
    for text, name in zip(box.get_texts(), legend, strict=True):
        text.set(text=name, **PLAIN_TEXT)
    if caption:  # matplotlib's own wrapping measures text as a formula, whatever it is told
        figure.supxlabel(textwrap.fill(caption, int(15 * figure.get_figwidth())), fontsize=8, **PLAIN_TEXT)
    return _as_png(figure, dpi=120)


def plot_pictures(pictures: Mapping[str, Image.Image]) -> bytes:
    """Draw a PNG file of the pictures under their names, in even rows of at most five."""
    columns = math.ceil(len(pictures) / math.ceil(len(pictures) / 5))
    aspect = max(picture.height / picture.width for picture in pictures.values())
    figure, panels = _panels(len(pictures), columns, width=3, height=3 * aspect + 0.3)
    for axes, (name, picture) in zip(panels, pictures.items(), strict=True):
        axes.imshow(picture.convert("RGB"))
        axes.set_title(name, fontsize=min(12, 380 / len(name)), **PLAIN_TEXT)
        axes.set_axis_off()
    return _as_png(figure, dpi=150)


def report_files(folder: Path, kind: str, names: Iterable[str], begun: bool) -> WrittenFiles:
    """Open the list of the report files that a "study" or a "sweep" has written in `folder`.

    If the list is missing but the work there has `begun`, the files are recognized by their first bytes.
    """

    def looks_ours(path: Path) -> bool:
        with path.open("rb") as file:
            start = file.read(200)
        is_report = b"Matplotlib" in start if path.suffix == ".png" else start[:4] in (b"run,", b"run ")
        return begun and is_report

    return WrittenFiles(folder, kind, names, looks_ours)


def write_report(written: WrittenFiles, files: Mapping[str, bytes], origin: str) -> None:
    """Write a report's files, unless one would replace a file of the user's. `origin` is for that message."""
    remove_partial_files(written.folder, recursive=False)
    written.require_replaceable(files, origin)
    for name, content in files.items():
        written.write(name, content)


def require_replaceable(path: Path, is_ours: Callable[[Path], object], what: str) -> None:
    """Refuse an `--out` that names, by mistake, any other file than an empty one or an earlier result.

    `is_ours` reads the file, and may raise for a foreign one. `what` names the result in the message.
    """
    if not path.exists():
        return
    with suppress(UsageError, ValueError, AttributeError, RecursionError):
        size = path.stat().st_size
        if path.is_file() and size <= MAX_BYTES and (size == 0 or is_ours(path)):
            return
    raise UsageError(f"{path} exists, and holds something other than {what}. Choose another --out.")


def _cells(
    rows: Sequence[Row], summarize: Callable[[str, list[float]], Any], last: Collection[str]
) -> list[list[Any]]:
    """The headings, then the cells of each row. What a row lacks stays empty."""
    labels, notes = keys_of(row.labels for row in rows) or [""], keys_of(row.notes for row in rows)
    names = sorted(keys_of(run for row in rows for run in row.runs), key=lambda name: name in last)
    lines = [[*labels, *names, *notes]]
    for row in rows:
        left, right = [row.labels.get(key, "") for key in labels], [row.notes.get(key, "") for key in notes]
        numbers = [summarize(name, values) if (values := _values(row.runs, name)) else "" for name in names]
        lines.append(left + numbers + right)
    return lines


def _values(runs: Sequence[Numbers], name: str) -> list[float]:
    return [run[name] for run in runs if run.get(name) is not None]


def _mean_and_std(values: Sequence[float]) -> str:
    if len(values) == 1:
        return as_text(values[0])
    if not all(map(math.isfinite, values)):
        return "nan"
    mean = as_text(fmean(values))
    decimals = len(mean.partition(".")[2])
    return f"{mean} ± {stdev(values):.{decimals}f}"


def _widths(lines: list[list[str]]) -> list[int]:
    return [max(map(len, column)) for column in zip(*lines, strict=True)]


def _panels(
    count: int, columns: int, width: float, height: float, margin: float = 0
) -> tuple[Any, list[Any]]:
    """A figure and its `count` axes. `width` and `height` are one panel's, in inches."""
    from matplotlib.figure import Figure  # slow to import

    rows, columns = (math.ceil(count / columns), columns) if count else (1, 1)
    figure = Figure(figsize=(width * columns + margin, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _as_png(figure: Any, dpi: int) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png", dpi=dpi)
    return file.getvalue()
