"""The figures in a study's folder."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

Metrics = Sequence[Mapping[str, float]]


def side_by_side(real: Image.Image | None, previews: Mapping[str, Path], path: Path) -> None:
    panels = {
        **({"real": real} if real else {}),
        **{name: Image.open(file) for name, file in previews.items()},
    }
    columns = math.ceil(len(panels) / math.ceil(len(panels) / 5))
    rows = math.ceil(len(panels) / columns)
    aspect = max(picture.height / picture.width for picture in panels.values())
    figure = Figure(figsize=(3 * columns, (3 * aspect + 0.3) * rows), layout="constrained")
    for index, (name, picture) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, index)
        axes.imshow(picture.convert("RGB"))
        axes.set_title(name, fontsize=min(12, 380 / len(name)))
        axes.set_axis_off()
    figure.savefig(path, dpi=150)


def curves(groups: Mapping[str, Sequence[Metrics]], wanted: Sequence[str], path: Path) -> None:
    """A panel for each logged name, periodic scores included, and a colour for each group of seeds."""
    logged = dict.fromkeys(name for runs in groups.values() for rows in runs for row in rows for name in row)
    names = [name for name in wanted if name in logged] + [n for n in logged if n.startswith("evaluation/")]
    names = list(dict.fromkeys(names))
    columns = min(len(names), 3) or 1
    rows = math.ceil(len(names) / columns) or 1
    figure = Figure(figsize=(4.2 * columns + 1.5, 3.2 * rows), layout="constrained")
    legend = {}
    for index, name in enumerate(names, start=1):
        axes = figure.add_subplot(rows, columns, index, title=name, xlabel="step")
        axes.set_yscale("log" if name.endswith("gradient_norm") else "linear")
        for color, (group, runs) in enumerate(groups.items()):
            for metrics in runs:
                if points := [(row["step"], row[name]) for row in metrics if row.get(name) is not None]:
                    marker = "." if len(points) < 20 else ""
                    (legend[group],) = axes.plot(
                        *zip(*points, strict=True), marker=marker, color=f"C{color}", linewidth=1
                    )
    figure.legend(legend.values(), legend.keys(), loc="outside right upper", fontsize="small")
    figure.savefig(path, dpi=120)
