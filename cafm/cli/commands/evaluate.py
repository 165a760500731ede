"""Score a model, or stored samples, against real data.

The reference's features are computed once and cached by content. Runs under torchrun too.
"""

import argparse
import json
import math

from cafm.cli.options import positive, user_path
from cafm.cli.options.model import (
    SAMPLING_OPTIONS,
    add_model_arguments,
    chosen_device,
    guided,
    load_model,
    sized,
)
from cafm.cli.options.scoring import add_scoring_arguments, evaluation_of
from cafm.utils.errors import require
from cafm.utils.files import remove_partial_files

FOR_MODELS = (
    "count",
    "conditions",
    "guidance",
    "interpolant",
    "protocol",
    "sampler",
    "steps",
    "shift",
    *SAMPLING_OPTIONS,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `cafm evaluate`."""
    parser.add_argument(
        "what",
        metavar="WHAT",
        help="a run, a checkpoint, a folder from `cafm sample`, or data of any kind that --reference takes",
    )
    add_scoring_arguments(parser)
    parser.add_argument(
        "--size",
        type=positive,
        metavar="N",
        help="draw images of N×N, or crop stored ones to that first, as ADM does",
    )
    parser.add_argument(
        "--raw", action="store_true", help="two files of arrays hold no images, as for `cafm pack`"
    )
    parser.add_argument(
        "--json", action="store_true", help="print the scores and how they were measured as JSON"
    )
    parser.add_argument("--out", type=user_path, metavar="FILE", help="also write that JSON to a file")
    add_model_arguments(parser)


def run(options: argparse.Namespace) -> None:
    """Score a model or stored samples, and print the scores."""
    from cafm.core.contracts.data import ArrayInfo
    from cafm.evaluation.reports import require_replaceable
    from cafm.evaluation.scores import Scores
    from cafm.evaluation.stored import is_model
    from cafm.parallel.world import joined
    from cafm.utils.urls import shown

    evaluation, path, out = evaluation_of(options), user_path(options.what), options.out
    if out:
        require(not out.is_dir(), f"--out must be a file, such as {out}/scores.json.")
        require_replaceable(out, Scores.load, "scores")
    with joined() as world:
        device = chosen_device(options, world.device)
        if is_model(path):
            model = sized(load_model(options.what, options, device), options.size)
            scores = evaluation.score(guided(model, options.guidance))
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
            arrays = ArrayInfo() if options.raw else None
            scores = evaluation.score_data(options.what, device, options.size, real=False, arrays=arrays)
        if not world.first:
            return
        print(json.dumps(scores.to_json(), indent=2) if options.json else scores.to_text())
        if out:
            remove_partial_files(out.parent, recursive=False)
            scores.save(out)
