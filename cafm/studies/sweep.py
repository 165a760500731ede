"""Scores several models over guidance scales, as in the paper's Tables 7 and 13."""

import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from cafm.evaluation import reports
from cafm.evaluation.cache import digest
from cafm.evaluation.evaluation import Evaluation
from cafm.evaluation.identity import DECODER_WEIGHTS, differing, identity_of, protocol_of
from cafm.evaluation.reports import Row
from cafm.evaluation.scores import Scores, first_difference, require_comparable
from cafm.models.model import Model
from cafm.parallel.world import World
from cafm.training.folder import read_scores
from cafm.utils.errors import UsageError, require
from cafm.utils.files import remove_partial_files
from cafm.utils.owned_files import WrittenFiles

Cell = tuple[str, float]  # a model's name and a guidance scale
SEED = re.compile(r"-seed=\d+$")  # how a study names the repeats of a run
TABLE, PLOT, SCORES = "guidance.csv", "guidance.png", "scores"
ORIGIN = "a sweep into this folder"

log = logging.getLogger(__name__)


def sweep(
    models: Mapping[Cell, Model], evaluation: Evaluation, folder: Path, world: World, device: torch.device
) -> dict[Cell, Scores]:
    """Score each model. Scores are stored under a digest of all that they depend on, and reused."""
    _require_one_protocol(models, device)
    world.on_first(lambda: _prepare_folder(folder))
    results = {}
    for name in dict.fromkeys(name for name, _ in models):
        variants = {cell: model for cell, model in models.items() if cell[0] == name}
        shared = next(iter(variants.values()))  # the variants have one generator
        identity = identity_of(shared)
        shared.to(device)
        for cell, model in variants.items():
            key = digest(*identity, evaluation.prepare(model))[:12]
            path = folder / SCORES / f"{name}-{cell[1]:g}-{key}.json"
            results[cell] = load_or_score(model, evaluation, path, world)
            first, value = next(iter(results[cell].values.items()))
            log.info("%s at guidance %g: %s %s", *cell, first, reports.as_text(value))
        shared.to("cpu")
    return results


def report(results: Mapping[Cell, Scores], folder: Path) -> str:
    """Write the spreadsheet and the plot, and return the table. A star marks each model's best row."""
    require_comparable({f"{name} at {w:g}": scores for (name, w), scores in results.items()}, ["guidance"])
    metrics = {name: metric for scores in results.values() for name, metric in scores.metrics.items()}
    ranking, lacking = next(iter(metrics)), dict.fromkeys(metrics, math.nan)
    groups: dict[str, dict[float, list[Scores]]] = {}
    for (name, w), scores in results.items():
        groups.setdefault(SEED.sub("", name), {}).setdefault(w, []).append(scores)

    rows, curves = [], []
    for group, by_scale in groups.items():
        losses = {w: fmean(scores.as_loss(ranking) for scores in seeds) for w, seeds in by_scale.items()}
        points = [(w, [lacking | scores.values for scores in seeds]) for w, seeds in by_scale.items()]
        curves.append((group, points))
        for w, runs in points:
            is_best = losses[w] == min(losses.values()) and losses[w] < math.inf
            rows.append(Row({"": group, "guidance": f"{w:g}"}, runs, {"": "*" if is_best else ""}))

    sheet = [Row({"run": name, "guidance": w}, [scores.values]) for (name, w), scores in results.items()]
    titles = {
        name: f"{name} {'↑' if metric['higher_is_better'] else '↓'}" for name, metric in metrics.items()
    }
    caption = next(iter(results.values())).summary(guidance=False)
    plot = reports.plot_curves(curves, titles, "guidance scale", caption)
    reports.write_report(_report_files(folder), {TABLE: reports.spreadsheet(sheet), PLOT: plot}, ORIGIN)
    return f"{reports.text_table(rows)}\n{caption}\nSaved: {folder / TABLE}, {folder / PLOT}"


def _report_files(folder: Path) -> WrittenFiles:
    begun = any((folder / SCORES).glob(f"*-{'[0-9a-f]' * 12}.json"))
    return reports.report_files(folder, "sweep", (TABLE, PLOT), begun)


def _prepare_folder(folder: Path) -> None:
    _report_files(folder).require_replaceable((TABLE, PLOT), ORIGIN)
    folder.mkdir(parents=True, exist_ok=True)
    remove_partial_files(folder / SCORES, recursive=False)


def _require_one_protocol(models: Mapping[Cell, Model], device: torch.device) -> None:
    """Refuse models whose scores could not share a table, before hours are spent on them."""
    by_name = {name: model for (name, _), model in models.items()}
    (first, leader), *others = by_name.items()
    for name, model in others:
        require(
            model.shape == leader.shape,
            f"{first} and {name} draw samples of different shapes ({leader.shape} against {model.shape}). "
            "Sweep each on its own, or give --size.",
        )
    protocols = {name: _protocol_on(device, model) for name, model in by_name.items()}
    if found := first_difference(differing(protocols, ["guidance"])):
        names, setting = found
        raise UsageError(
            f"{names} are sampled differently ({setting}). "
            "Give all the same choices, for example with --protocol."
        )


def _protocol_on(device: torch.device, model: Model) -> dict[str, Any]:
    """The protocol that the model will have on `device`. While it waits on the CPU, its own says float32."""
    return protocol_of(model) | ({"precision": model.sampling.gpu_precision} if device.type == "cuda" else {})


def load_or_score(model: Model, evaluation: Evaluation, path: Path, world: World) -> Scores:
    """Read a model's scores from `path`, or else measure them and store them there."""
    if stored := world.on_first(lambda: read_scores(path)):
        decoder = protocol_of(model).get(DECODER_WEIGHTS)  # a name on the Hub may have got other weights
        if (stored.protocol or {}).get(DECODER_WEIGHTS, decoder) == decoder:
            return stored
    scores = evaluation.score(model)
    world.on_first(lambda: scores.save(path))
    return scores
