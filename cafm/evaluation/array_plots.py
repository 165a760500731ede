"""Pictures of samples that are no images: tables, signals, fields and clips."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from cafm.core.contracts.data import ArrayInfo

Sets = Mapping[str, np.ndarray]  # samples (N, ...) by name. The first sets the scale of the plots.

SHOWN = 8  # signals, fields or clips of each set
MAX_COLUMNS, MAX_CHANNELS, MAX_FRAMES, MAX_PAIRS = 16, 4, 8, 4
COLOURS = {"data": "silver", "generated": "tab:blue"}


def plot_arrays(sets: Sets, arrays: ArrayInfo, title: str = "") -> Image.Image:
    """Plot "data" and "generated" samples, or only the latter, in their own units."""
    axis = arrays.axis
    sets = {name: x[:, None] if axis is None else np.moveaxis(x, axis + 1, 1) for name, x in sets.items()}
    sets = {name: np.nan_to_num(x.astype(float)).clip(-1e100, 1e100) for name, x in sets.items()}
    figure = Figure(layout="constrained")
    figure.suptitle(title)
    dimensions = next(iter(sets.values())).ndim - 2
    if dimensions == 0:
        _table(figure, sets, arrays)
    else:
        (_signals if dimensions == 1 else _fields)(figure, {name: x[:SHOWN] for name, x in sets.items()})
    return rendered(figure)


def rendered(figure: Figure) -> Image.Image:
    """Draw a figure as an RGB image."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def _table(figure: Figure, sets: Sets, arrays: ArrayInfo) -> None:
    """A histogram of each of the first columns, and scatter plots of the pairs that depend most on each other."""
    first = next(iter(sets.values()))[:, :MAX_COLUMNS]
    count = first.shape[1]
    names = [name[:28] for name in arrays.columns] or [f"value {place}" for place in range(count)]
    low, high = first.min(0), first.max(0)
    margin = np.where(high > low, (high - low) / 6, np.maximum(1, np.abs(low) / 1000))
    limits = np.stack([low - margin, high + margin], axis=1)
    scores = (first - first.mean(0)) / np.where(high > low, first.std(0), 1)
    dependence = np.abs(scores.T @ scores)
    pairs = sorted(zip(*np.triu_indices(count, 1), strict=True), key=lambda pair: -dependence[pair])[
        :MAX_PAIRS
    ]
    across = min(4, count + len(pairs))
    down = math.ceil((count + len(pairs)) / across)
    figure.set_size_inches(max(3.6, 2.2 * across), 0.4 + 1.9 * down)
    plain: dict[str, Any] = {"parse_math": False, "fontsize": "small"}  # a header is text, also with $ in it
    for place in range(count):
        axes = figure.add_subplot(down, across, place + 1, yticks=[])
        axes.set_xlabel(names[place], **plain)
        for name, x in sets.items():
            shares, edges = np.histogram(x[:, place].clip(*limits[place]), 24, tuple(limits[place]))
            axes.stairs(shares / len(x), edges, fill=name == "data", color=COLOURS[name], label=name)
    for place, (a, b) in enumerate(pairs, count + 1):
        axes = figure.add_subplot(down, across, place, xlim=limits[a], ylim=limits[b])
        axes.set_xlabel(names[a], **plain)
        axes.set_ylabel(names[b], **plain)
        for name, x in sets.items():
            axes.scatter(x[:500, a], x[:500, b], s=8 if name == "data" else 2, color=COLOURS[name])
    figure.axes[0].legend(fontsize="x-small")


def _signals(figure: Figure, sets: Sets) -> None:
    """A row for each set and channel, and a column for each sample."""
    channels, count = min(MAX_CHANNELS, next(iter(sets.values())).shape[1]), min(6, *map(len, sets.values()))
    figure.set_size_inches(1 + 1.8 * count, 0.5 + 1.1 * channels * len(sets))
    rows = figure.subplots(channels * len(sets), count, squeeze=False, sharex=True)
    for place, (name, x) in enumerate(sets.items()):
        for channel in range(channels):
            row = rows[place * channels + channel]
            row[0].set_ylabel(name if channels == 1 else f"{name} {channel}", fontsize="small")
            for axes, signal in zip(row, x[:, channel], strict=False):
                axes.plot(signal, color="grey" if name == "data" else COLOURS[name], linewidth=0.8)
                if axes is not rows[channel, 0]:
                    axes.sharey(rows[channel, 0])
                axes.tick_params(labelleft=axes is row[0], labelsize="x-small")


def _fields(figure: Figure, sets: Sets) -> None:
    """A sheet for each set and channel. A clip is a row of its frames; three channels of a clip are colours."""
    first = next(iter(sets.values()))
    coloured = first.shape[1] == 3 and first.ndim > 4
    channels: list[Any] = [slice(3)] if coloured else list(range(min(MAX_CHANNELS, first.shape[1])))
    sheets = {
        (name, n): _sheet(x[:, c], coloured) for name, x in sets.items() for n, c in enumerate(channels)
    }
    height, width = next(iter(sheets.values())).shape[:2]
    figure.set_size_inches(1 + 4.5 * len(sets), 0.6 + len(channels) * (0.4 + min(6, 4.5 * height / width)))
    rows = figure.subplots(len(channels), len(sets), squeeze=False)
    for number, (row, channel) in enumerate(zip(rows, channels, strict=True)):
        low, high = first[:, channel].min(), first[:, channel].max()
        for axes, name in zip(row, sets, strict=True):
            axes.set_title(name if len(channels) == 1 else f"{name}, channel {number}", fontsize="small")
            axes.set_axis_off()
            sheet = sheets[name, number]
            if coloured:
                axes.imshow(np.nan_to_num((sheet - low) / ((high - low) or 1), nan=1).clip(0, 1))
            else:
                shown = axes.imshow(sheet, vmin=low, vmax=high, interpolation="nearest")
        if not coloured:
            figure.colorbar(shown, ax=row, shrink=0.9)


def _sheet(x: np.ndarray, coloured: bool) -> np.ndarray:
    """Tile (N, [3,] [frames…,] H, W) into one picture, with gaps of NaN."""
    x = np.moveaxis(x, 1, -1) if coloured else x[..., None]
    if x.ndim == 4:  # four fields to a row
        x = np.pad(x, [(0, -len(x) % 4), *[(0, 0)] * 3], constant_values=np.nan).reshape(-1, 4, *x.shape[1:])
    x = x.reshape(len(x), -1, *x.shape[-3:])
    x = x[:, :: math.ceil(x.shape[1] / MAX_FRAMES)]
    gap = max(1, max(x.shape[2:4]) // 24)
    x = np.pad(x, [(0, 0), (0, 0), (0, gap), (0, gap), (0, 0)], constant_values=np.nan)
    sheet = x.transpose(0, 2, 1, 3, 4).reshape(len(x) * x.shape[2], -1, x.shape[-1])
    return sheet if coloured else sheet[..., 0]
