"""Draw samples from a run or a public checkpoint.

Sample i depends only on the seed, i and its class, whatever the batch or the number of ranks.
Repeating a command resumes it. For several GPUs: torchrun --nproc-per-node=8 -m cafm sample ...
"""

import argparse
from pathlib import Path

from cafm.options.model import (
    add_model_arguments,
    chosen_device,
    guided,
    import_modules,
    load_model,
    positive,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run's folder, a model file or a public checkpoint")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    parser.add_argument(
        "--count", type=positive, metavar="N", help="by default 64, or 8 for each of a few classes"
    )
    parser.add_argument(
        "--class",
        "--prompt",
        dest="conditions",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="class names, class numbers or prompts, which take turns",
    )
    parser.add_argument(
        "--format",
        choices=["grid", "png", "npz"],
        help="grid.png alone, or with PNG files (the default), or with ADM's samples.npz",
    )
    sampling = add_model_arguments(parser)
    sampling.add_argument("--guidance", type=float, metavar="SCALE", help="1 is unguided")


def run(options: argparse.Namespace) -> None:
    from cafm.parallel.world import joined
    from cafm.sampling.job import write_samples

    import_modules(options)
    with joined() as world:
        model = load_model(options.model, options, chosen_device(options, world.device))
        model = guided(model, options.guidance)
        asked, classes = options.conditions, model.conditioner.classes
        count = options.count or (8 * len(asked) if asked else 8 * classes if 3 < classes <= 20 else 64)
        if asked:
            model.conditioner.parse(asked)  # a misspelt class is reported even if its turn never comes
            conditions = [asked[i % len(asked)] for i in range(count)]
        else:
            conditions = model.sampling.conditions(model.conditioner, count, options.seed)
        folder = options.out.expanduser()
        result = write_samples(model, folder, conditions, world, options.format, options.seed, options.batch)
        if world.first:
            print(f"{count:,} samples: {result}")
