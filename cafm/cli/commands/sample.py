"""Draw samples from a run, a public checkpoint, or a pipeline's folder or Hub name.

Sample i depends only on the seed, i and its class or prompt, whatever the batch or the number of ranks.
Repeating a command resumes it. For several GPUs: torchrun --nproc-per-node=8 -m cafm sample ...
"""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cafm.cli.options import positive, user_path
from cafm.cli.options.model import add_model_arguments, chosen_device, guided, load_model
from cafm.utils.errors import counted, require

if TYPE_CHECKING:
    from cafm.core.contracts.data import AnyCondition, Condition
    from cafm.models.model import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `cafm sample`."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run's folder, a model file, a public checkpoint or a pipeline")
    add("--out", required=True, type=user_path, metavar="DIR")
    add(
        "--count",
        type=positive,
        metavar="N",
        help="by default 64, or 8 for each of a few classes or prompts, or 1 for each line of --prompts",
    )
    add(
        "--format",
        choices=["grid", "png", "npz", "csv"],
        help="grid.png alone, or with PNG files (the default for images), samples.npz, or samples.csv for a table",
    )
    add(
        "--size",
        type=positive,
        nargs="+",
        metavar="N",
        help="the images' side, or their width and height, if the model allows other sizes",
    )

    add = parser.add_argument_group("what to draw").add_mutually_exclusive_group().add_argument
    several: dict = {"nargs": "+", "action": "extend"}
    add("--class", dest="classes", metavar="NAME", help="class names or numbers, used in turn", **several)
    add("--prompt", metavar="TEXT", help="prompts, used in turn", **several)
    add(
        "--prompts",
        type=user_path,
        metavar="FILE",
        help='one prompt a line, or JSON lines with a "prompt" each',
    )
    add(
        "--geneval",
        type=user_path,
        metavar="FILE",
        help="GenEval's evaluation_metadata.jsonl, or an expanded one",
    )
    add("--dpg", type=user_path, metavar="FOLDER", help="DPG-Bench's folder of prompts")
    add(
        "--conditions",
        metavar="DATA",
        help="the class or caption, and the fields, of each sample of this data",
    )
    parser.add_argument(
        "--field",
        metavar="NAME=VALUE",
        help="a field that the model takes: a file, a folder with one for each sample, or numbers",
        **several,
    )

    add_model_arguments(parser)


def run(options: argparse.Namespace) -> None:
    """Draw the samples, and lay them out for a benchmark's scorer if one was named."""
    from cafm.evaluation.sampling.job import write_samples
    from cafm.evaluation.sampling.prompts import DPG, PER_PROMPT, GenEval, arrange, read_prompts
    from cafm.parallel.world import joined

    size = options.size or []
    require(len(size) <= 2, "--size takes a side, or a width and a height.")
    benchmark: GenEval | DPG | None = None
    if options.geneval or options.dpg:
        require(
            not options.count and options.format in (None, "png"),
            f"A benchmark has {PER_PROMPT} PNG files for each prompt. Leave --count and --format out.",
        )
        benchmark = DPG(options.dpg) if options.dpg else GenEval(options.geneval)
    listed = read_prompts(options.prompts) if options.prompts else []

    with joined() as world:
        model = load_model(options.model, options, chosen_device(options, world.device))
        model = guided(model.with_size(size[-1], size[0]) if size else model, options.guidance)
        require(not options.dpg or model.shape[-1] == model.shape[-2], "DPG-Bench needs square images.")
        if benchmark:
            listed = [prompt for prompt in benchmark.prompts for _ in range(PER_PROMPT)]
        conditions = _all_conditions(model, options, listed)
        result = write_samples(
            model, options.out, conditions, world, options.format, options.seed, options.batch
        )
        if benchmark:
            result = world.on_first(lambda: arrange(benchmark, result))
        if world.first:
            print(f"{counted(len(conditions), 'sample')}: {result}")


def _all_conditions(
    model: "Model", options: argparse.Namespace, listed: list[str]
) -> Sequence["AnyCondition"]:
    """The condition of each sample, with any fields."""
    from cafm.evaluation.conditions import DataConditions, GivenConditions, GivenFields

    if options.conditions:
        require(not options.field, "--conditions brings its own fields. Leave --field out.")
        return DataConditions(options.conditions, model, options.count)
    if not (options.field or model.fields):
        return _conditions(model, options, listed, options.count)
    given = GivenFields(options.field or (), model)
    missing = ", ".join(name for name in model.fields if name not in given.values)
    require(not missing, f"This model needs fields: {missing}. Give --field NAME=FILE, or --conditions DATA.")
    require(
        options.classes or not model.conditioner.classes,
        "This model needs a class beside the fields. Give --class, with one for all samples or one for each.",
    )
    count = options.count or (given.count if given.count > 1 else None)
    return GivenConditions(_conditions(model, options, listed, count), given)


def _conditions(
    model: "Model", options: argparse.Namespace, listed: list[str], count: int | None
) -> list["Condition"]:
    """The class or prompt of each sample. `listed` are the prompts that came from a file."""
    from cafm.core.contracts.options import ConditionerOptions

    asked, classes = listed or options.prompt or options.classes, model.conditioner.classes
    takes_prompts = ConditionerOptions(model.conditioner).takes_prompts
    if not asked:
        count = count or (8 * classes if 3 < classes <= 20 else 64)
        return model.sampling.conditions(model.conditioner, count, options.seed, model.arrays)
    require(
        not (options.prompt and classes and takes_prompts is False),
        "This model takes classes, not prompts. Use --class.",
    )
    if options.classes and takes_prompts:
        require(all(name.isdecimal() for name in asked), "This model takes text. Use --prompt.")
        asked = [int(name) for name in asked]
    model.conditioner.parse(asked)  # a misspelt class is reported even if its turn never comes
    return [asked[i % len(asked)] for i in range(count or len(listed) or 8 * len(asked))]
