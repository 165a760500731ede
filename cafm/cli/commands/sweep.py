"""Score several models at several guidance scales, for a table and a plot.

Finished scores are kept, so repeating a command resumes it, and more scales or models may be added.
A study stands for all its runs, and runs that differ only in their seed share a row.
"""

import argparse
import re
from pathlib import Path

from cafm.cli.options.model import add_model_arguments, chosen_device, guided, import_modules, load_model
from cafm.cli.options.scoring import add_scoring_arguments, evaluation_of
from cafm.utils.errors import require

NAME = r"[^\W_][\w .+-]*"  # safe as a folder, a spreadsheet's cell and a legend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", nargs="+", metavar="[NAME=]MODEL", help="runs, studies or public checkpoints"
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    add_scoring_arguments(parser)
    sampling = add_model_arguments(parser)
    sampling.add_argument(
        "--guidance", required=True, type=float, nargs="+", metavar="SCALE", help="1 is unguided"
    )


def run(options: argparse.Namespace) -> None:
    from cafm.parallel.world import joined
    from cafm.studies.sweep import report, sweep

    import_modules(options)
    evaluation, folder = evaluation_of(options), options.out.expanduser()
    named = [_named(text) for given in options.models for text in _runs_in(given)]
    paths = dict(named)
    require(len(paths) == len(named), "Two models have the same name. Write each as NAME=MODEL.")
    with joined() as world:
        # They wait on the CPU, so that one at a time needs the GPU's memory.
        models = {name: load_model(path, options, "cpu") for name, path in paths.items()}
        variants = {
            (name, w): guided(model, w) for name, model in models.items() for w in sorted(options.guidance)
        }
        results = sweep(variants, evaluation, folder, world, chosen_device(options, world.device))
        if world.first:
            print(report(results, folder))


def _runs_in(text: str) -> list[str]:
    from cafm.studies.report import finished_runs

    return [str(run) for run in finished_runs(Path(text).expanduser())] or [text]


def _named(text: str) -> tuple[str, str]:
    if not Path(text).exists() and (named := re.fullmatch(f"({NAME})=(.+)", text)):
        return named[1], named[2]
    path = Path(text).expanduser().resolve()
    name = path.name if path.is_dir() else path.parent.name if path.stem == "model" else path.stem
    return "_".join(re.findall(f"{NAME}(?:={NAME})*", name)) or "model", text
