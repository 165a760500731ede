"""Score several models at their own or at several guidance scales, for a table and a plot.

Finished scores are kept, so repeating a command resumes it, and more scales or models may be added.
A study's folder means all its runs, and runs that differ only in their seed share a row.
"""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from cafm.cli.options import positive, user_path
from cafm.cli.options.model import add_model_arguments, chosen_device, guided, load_model, sized
from cafm.cli.options.scoring import add_scoring_arguments, evaluation_of
from cafm.utils.errors import require

if TYPE_CHECKING:
    from cafm.models.model import Model

NAME = r"[^\W_][\w .+-]*"  # safe in a file name, a spreadsheet's cell and a legend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `cafm sweep`."""
    parser.add_argument(
        "models", nargs="+", metavar="[NAME=]MODEL", help="runs, studies or public checkpoints"
    )
    parser.add_argument("--out", required=True, type=user_path, metavar="DIR")
    add_scoring_arguments(parser)
    parser.add_argument("--size", type=positive, metavar="N", help="draw images of N×N, if the models can")
    add_model_arguments(parser, several_scales=True)


def run(options: argparse.Namespace) -> None:
    """Score every model at every scale, and print the table."""
    from cafm.parallel.world import joined
    from cafm.studies.report import finished_runs
    from cafm.studies.sweep import report, sweep

    evaluation, folder = evaluation_of(options), options.out
    named = [_named(str(run)) for text in options.models for run in finished_runs(user_path(text)) or [text]]
    paths = dict(named)
    require(len(paths) == len(named), "Two models have the same name. Write each as NAME=MODEL.")
    with joined() as world:
        # The models wait on the CPU, so that only one at a time takes up the GPU's memory.
        models = {name: _load(path, options) for name, path in paths.items()}
        variants = {
            (name, w): guided(model, w)
            for name, model in models.items()
            for w in sorted(options.guidance or [model.sampling.guidance])
        }
        results = sweep(variants, evaluation, folder, world, chosen_device(options, world.device))
        if world.first:
            print(report(results, folder))


def _load(path: str, options: argparse.Namespace) -> "Model":
    """Load a model on the CPU. `--base` applies to those that have adapters."""
    from cafm.models.files import read_weights

    if options.base and not read_weights(path).lora:
        options = argparse.Namespace(**vars(options) | {"base": None})
    return sized(load_model(path, options, "cpu"), options.size)


def _named(text: str) -> tuple[str, str]:
    """A model's name and path, from `NAME=MODEL` or else from the safe characters of the path's last part."""
    if not Path(text).exists() and (named := re.fullmatch(f"({NAME})=(.+)", text)):
        return named[1], named[2]
    path = user_path(text).resolve()
    name = path.name if path.is_dir() else path.stem
    if not path.is_dir() and name == "model":  # a run's model file
        name = path.parent.name
    elif (
        not path.is_dir() and (path.parent / "config.gin").exists()
    ):  # another of its models, such as the best
        run, mark, seed = path.parent.name.partition("-seed=")
        name = f"{run}-{name}{mark}{seed}"
    return "_".join(re.findall(f"{NAME}(?:={NAME})*", name)) or "model", text
