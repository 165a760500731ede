"""Scores of several models over guidance scales, as in the paper's Tables 7 and 13."""

import logging
import math
import os
import re
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from cafm.core.contracts.options import EncoderOptions
from cafm.evaluation.cache import digest
from cafm.evaluation.evaluation import Evaluation
from cafm.evaluation.identity import DECODER_WEIGHTS, code_of_model, model_digest, protocol_of
from cafm.evaluation.reports import PLAIN_TEXT, add_legend, as_png, report_files, spreadsheet
from cafm.evaluation.scores import DamagedScores, Scores, aligned, as_text, require_comparable, with_spread
from cafm.models.files import card_of
from cafm.models.model import Model
from cafm.parallel.world import World
from cafm.utils.errors import require
from cafm.utils.files import remove_partial_files
from cafm.utils.owned_files import WrittenFiles

Cell = tuple[str, float]  # a model's name and a guidance scale
Curve = dict[float, list[Scores]]  # for each guidance scale, the scores of every seed
SEED = re.compile(r"-seed=\d+$")  # how a study names the repeats of a run
TABLE, PLOT, SCORES = "guidance.csv", "guidance.png", "scores"

log = logging.getLogger(__name__)


def sweep(
    models: Mapping[Cell, Model], evaluation: Evaluation, folder: Path, world: World, device: torch.device
) -> dict[Cell, Scores]:
    """Each score is stored under a digest of all that it depends on, and is never measured twice."""
    _require_one_protocol(models, device)
    world.on_first(lambda: _claim(folder))
    results = {}
    for name in dict.fromkeys(name for name, _ in models):
        variants = {cell: model for cell, model in models.items() if cell[0] == name}
        shared = next(iter(variants.values()))  # the variants have one generator
        identity = model_digest(shared), card_of(shared) | {"sampling": None}, *_local_parts(shared)
        shared.to(device)
        for cell, model in variants.items():
            key = digest(*identity, evaluation.prepare(model))[:12]
            path = folder / SCORES / f"{name}-{cell[1]:g}-{key}.json"
            results[cell] = _scores(model, evaluation, path, world)
            first, value = next(iter(results[cell].values.items()))
            log.info("%s at guidance %g: %s %s", *cell, first, as_text(value))
        shared.to("cpu")
    return results


def report(results: Mapping[Cell, Scores], folder: Path) -> str:
    """Write the table and the plot, and give the table as text. A star marks each model's best row."""
    require_comparable({f"{name} at {w:g}": scores for (name, w), scores in results.items()}, ["guidance"])
    names = list(dict.fromkeys(name for scores in results.values() for name in scores.values))
    rows = ([run, w, *(s.values.get(name, "") for name in names)] for (run, w), s in results.items())
    curves, caption = _by_group(results), next(iter(results.values())).summary(guidance=False)
    written = _claim(folder)
    written.write(TABLE, spreadsheet([["run", "guidance", *names], *rows]))
    written.write(PLOT, _plot(curves, names, caption))
    lines = [["", "guidance", *names, ""]]
    for group, curve in curves.items():
        as_loss = {w: fmean(scores.as_loss(names[0]) for scores in seeds) for w, seeds in curve.items()}
        for w, seeds in curve.items():
            numbers = [with_spread(_values(seeds, name)) for name in names]
            lines.append([group, f"{w:g}", *numbers, "*" * (as_loss[w] == min(as_loss.values()) < math.inf)])
    return f"{aligned(lines)}\n{caption}\nSaved: {folder / TABLE}, {folder / PLOT}"


def _by_group(results: Mapping[Cell, Scores]) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for (name, w), scores in results.items():
        curves.setdefault(SEED.sub("", name), {}).setdefault(w, []).append(scores)
    return curves


def _values(seeds: list[Scores], name: str) -> list[float]:
    return [scores.values.get(name, math.nan) for scores in seeds]


def _claim(folder: Path) -> WrittenFiles:
    begun = any((folder / SCORES).glob(f"*-{'[0-9a-f]' * 12}.json"))
    written = report_files(folder, "sweep", (TABLE, PLOT), begun)
    written.require_replaceable((TABLE, PLOT), "a sweep into this folder")
    folder.mkdir(parents=True, exist_ok=True)
    for place in (folder, folder / SCORES):
        remove_partial_files(place, recursive=False)
    return written


def _local_parts(model: Model) -> list[Any]:
    """The content of what the model's card only names, and the user may change: folders, and their own code."""
    parts: tuple[Any, ...] = (model.decoder, model.conditioner)
    local = (
        part for part in parts if Path(EncoderOptions(part).weights_name or os.devnull).expanduser().is_dir()
    )
    return [
        *(part.signature() for part in local if EncoderOptions(part).signature),
        *filter(None, [code_of_model(model)]),
    ]


def _require_one_protocol(models: Mapping[Cell, Model], device: torch.device) -> None:
    """Before hours are spent on scores that could not share a table."""
    (first, leader), *others = ((name, model) for (name, _), model in models.items())
    expected = _protocol_on(device, leader)
    for name, model in others:
        require(
            model.shape == leader.shape,
            f"{first} and {name} draw samples of different shapes ({leader.shape} against {model.shape}). "
            "Sweep each on its own.",
        )
        for key, value in _protocol_on(device, model).items():
            require(
                key == "guidance" or value == expected.get(key),
                f"{first} and {name} are sampled differently ({key}: {expected.get(key)} against {value}). "
                "Give all the same choices, for example with --protocol.",
            )


def _protocol_on(device: torch.device, model: Model) -> dict[str, Any]:
    """What it will be there. While a model waits on the CPU, its protocol says float32."""
    protocol = protocol_of(model)
    if DECODER_WEIGHTS in protocol:
        del protocol["decoder"]
    return protocol | ({"precision": model.sampling.gpu_precision} if device.type == "cuda" else {})


def _scores(model: Model, evaluation: Evaluation, path: Path, world: World) -> Scores:
    def recall() -> Scores | None:
        with suppress(FileNotFoundError, DamagedScores):
            return Scores.load(path)
        return None

    if stored := world.on_first(recall):
        decoder = protocol_of(model).get(DECODER_WEIGHTS)  # a name on the Hub may have got other weights
        if (stored.protocol or {}).get(DECODER_WEIGHTS, decoder) == decoder:
            return stored
    scores = evaluation.score(model)
    world.on_first(lambda: scores.save(path))
    return scores


def _plot(curves: Mapping[str, Curve], names: list[str], caption: str) -> bytes:
    from matplotlib.figure import Figure

    columns = min(len(names), 3)
    rows = math.ceil(len(names) / columns)
    figure = Figure(figsize=(max(3.6 * columns, 6), 2.8 * rows + 0.4), layout="constrained")
    lines = {}
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, place)
        for group, curve in curves.items():
            points = [_values(seeds, name) for seeds in curve.values()]
            (line,) = axes.plot(list(curve), list(map(fmean, points)), marker="o", markersize=4)
            lines[group] = line
            axes.vlines(list(curve), list(map(min, points)), list(map(max, points)), color=line.get_color())
        every = (scores for curve in curves.values() for seeds in curve.values() for scores in seeds)
        higher = any(scores.metrics.get(name, {}).get("higher_is_better") for scores in every)
        axes.set_xlabel("guidance scale")
        axes.set_title(f"{name} {'↑' if higher else '↓'}", **PLAIN_TEXT)
        axes.grid(alpha=0.3)
    add_legend(figure.axes[0], lines)
    # Matplotlib's own wrapping measures text as a formula, whatever it is told.
    figure.suptitle(textwrap.fill(caption, int(15 * figure.get_figwidth())), fontsize=8, **PLAIN_TEXT)
    return as_png(figure, dpi=130)
