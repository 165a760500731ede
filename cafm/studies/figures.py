"""The figures in a study's folder."""

import math
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from PIL import Image

from cafm.evaluation.reports import PLAIN_TEXT, add_legend, as_png

Metrics = Sequence[Mapping[str, float]]


def side_by_side(panels: Mapping[str, Image.Image]) -> bytes:
    """A PNG file of the pictures under their names."""
    columns = math.ceil(len(panels) / math.ceil(len(panels) / 5))
    rows = math.ceil(len(panels) / columns)
    aspect = max(picture.height / picture.width for picture in panels.values())
    figure = Figure(figsize=(3 * columns, (3 * aspect + 0.3) * rows), layout="constrained")
    for index, (name, picture) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, index)
        axes.imshow(picture.convert("RGB"))
        axes.set_title(name, fontsize=min(12, 380 / len(name)), **PLAIN_TEXT)
        axes.set_axis_off()
    return as_png(figure, dpi=150)


def curves(groups: Mapping[str, Sequence[Metrics]], wanted: Sequence[str]) -> bytes:
    """A PNG file with a panel for each logged name, periodic scores included, and a colour for each group of seeds."""
    logged = dict.fromkeys(name for runs in groups.values() for rows in runs for row in rows for name in row)
    names = [name for name in wanted if name in logged] + [n for n in logged if n.startswith("evaluation/")]
    names = list(dict.fromkeys(names))
    columns = min(len(names), 3) or 1
    rows = math.ceil(len(names) / columns) or 1
    figure = Figure(figsize=(4.2 * columns + 1.5, 3.2 * rows), layout="constrained")
    legend = {}
    for index, name in enumerate(names, start=1):
        axes = figure.add_subplot(rows, columns, index, xlabel="step")
        axes.set_title(name, **PLAIN_TEXT)
        axes.set_yscale("log" if name.endswith("gradient_norm") else "linear")
        for color, (group, runs) in enumerate(groups.items()):
            for metrics in runs:
                if points := [(row["step"], row[name]) for row in metrics if row.get(name) is not None]:
                    marker = "." if len(points) < 20 else ""
                    (legend[group],) = axes.plot(
                        *zip(*points, strict=True), marker=marker, color=f"C{color}", linewidth=1
                    )
    add_legend(figure, legend, loc="outside right upper", fontsize="small")
    return as_png(figure, dpi=120)
