"""Score a model, or stored samples, against real data.

The reference's features are computed once and cached by content. Runs under torchrun too.
"""

import argparse
import json
import math
from pathlib import Path

from cafm.cli.options.model import (
    CHOICES,
    add_model_arguments,
    chosen_device,
    guided,
    import_modules,
    load_model,
    positive,
)
from cafm.cli.options.scoring import add_scoring_arguments, evaluation_of
from cafm.utils.errors import require
from cafm.utils.files import remove_partial_files

FOR_MODELS = ("count", "guidance", "interpolant", "protocol", "sampler", "steps", "shift", *CHOICES)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "what",
        metavar="WHAT",
        help="a run, a checkpoint, a folder from `cafm sample`, or anything that REF may be",
    )
    add_scoring_arguments(parser)
    parser.add_argument(
        "--size", type=positive, metavar="N", help="crop stored images to N×N first, as ADM does"
    )
    parser.add_argument(
        "--json", action="store_true", help="print the scores and how they were measured as JSON"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="also store that JSON")
    sampling = add_model_arguments(parser)
    sampling.add_argument("--guidance", type=float, metavar="SCALE", help="1 is unguided")


def run(options: argparse.Namespace) -> None:
    from cafm.evaluation.scores import require_replaceable
    from cafm.evaluation.stored import is_run
    from cafm.models.files import runs_in
    from cafm.models.pipelines import INDEX
    from cafm.models.torch_files import SUFFIXES
    from cafm.parallel.world import joined
    from cafm.utils.urls import shown

    import_modules(options)
    evaluation, path = evaluation_of(options), Path(options.what).expanduser()
    if out := options.out and options.out.expanduser():
        require_replaceable(out)
    with joined() as world:
        device = chosen_device(options, world.device)
        if path.suffix.lower() in SUFFIXES or is_run(path) or (path / INDEX).is_file() or runs_in(path):
            require(options.size is None, "--size is for stored images. A model is scored at its own size.")
            scores = evaluation.score(guided(load_model(options.what, options, device), options.guidance))
            require(
                not all(map(math.isnan, scores.values.values())), f"{path} draws samples that are not finite."
            )
        else:
            for name in FOR_MODELS:
                require(
                    getattr(options, name) is None,
                    f"--{name.replace('_', '-')} is for models, but there is no run or checkpoint at "
                    f"{shown(options.what)}.",
                )
            scores = evaluation.score_data(options.what, device, options.size, real=False)
        if not world.first:
            return
        print(json.dumps(scores.to_json(), indent=2) if options.json else scores.to_text())
        if out:
            remove_partial_files(out.parent, recursive=False)
            scores.save(out)
