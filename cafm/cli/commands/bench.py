"""Measure speed and memory on this machine, against a baseline in the same run.

Without a benchmark's name, runs the whole suite for this device.
"""

import argparse
import json
from importlib import import_module
from pathlib import Path

from cafm.cli.options import positive
from cafm.utils.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add a subcommand for each benchmark."""
    parser.add_argument(
        "--out", type=Path, default=Path("bench.json"), help="the file for the suite's results"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    benchmarks = parser.add_subparsers(title="benchmarks", dest="benchmark")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        benchmark = benchmarks.add_parser(name, help=summary, description=summary)
        benchmark.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print the result as JSON"
        )
        return benchmark

    def add_on_model(name: str, summary: str, model: str) -> argparse.ArgumentParser:
        benchmark = add(name, summary)
        benchmark.add_argument(
            "--model", default=model, help="MLP, SiT-B/2, JiT-H/16, ... (default: %(default)s)"
        )
        benchmark.add_argument("--batch", type=positive, default=2)
        benchmark.add_argument("--set", dest="overrides", action="append", default=[], metavar="NAME=VALUE")
        return benchmark

    step = add_on_model(
        "step", "a cycle of 16 D steps and one G step, against the paper's algorithm", "SiT-B/2"
    )
    step.add_argument(
        "--precision",
        choices=["float32", "tf32", "bf16"],
        help="of cafm's own steps; the baseline stays at TF32",
    )
    step.add_argument("--rounds", type=positive, default=3, help="timed steps of each kind")
    step.add_argument("--gin", metavar="FILE", help="time this recipe on the model, in place of the paper's")
    step.add_argument("--alone", action="store_true", help="skip the baseline, for batches too large for it")

    blocks = add_on_model("blocks", "a cycle with blocks wrapped from outside, against stages", "SiT-B/2")
    lora = add_on_model(
        "lora", "a cycle that trains adapters, against one that trains all weights", "SiT-B/2"
    )
    lora.add_argument("--rank", type=positive, default=16)
    for comparison in (blocks, lora):
        comparison.add_argument("--rounds", type=positive, default=5, help="timed steps of each kind")

    add_on_model("accuracy", "the gradients of each fast path, against float64", "SiT-B/2")

    loop = add_on_model("loop", "the whole loop with data and logs, against the bare step", "JiT-B/16")
    loop.add_argument("--steps", type=positive, default=10)

    data = add("data", "reading shards against a stock WebDataset pipeline; starting, resuming and packing")
    data.add_argument("--samples", type=positive, default=1024, help="samples to read in each round")
    data.add_argument("--rounds", type=positive, default=3)
    data.add_argument("--index", type=positive, default=1_281_167, help="samples in the large index")
    data.add_argument("--pack", type=positive, default=3000, help="images to pack, then ten times as many")

    sample = add("sample", "the samplers, against the network calls of SiT's and JiT's published code")
    sample.add_argument("--model", dest="models", nargs="+", default=["SiT-B/2", "JiT-B/16"], metavar="NAME")
    sample.add_argument("--batch", type=positive, default=2)
    sample.add_argument("--steps", type=positive, default=3, help="the speedup is the same for any number")
    sample.add_argument("--guidance", type=float, default=1.0)
    sample.add_argument("--rounds", type=positive, default=3)


def run(options: argparse.Namespace) -> None:
    """Run a module of `cafm.cli.bench`, each of which has `run(**options)` and `describe(result)`."""
    import torch

    benchmark = import_module(f"cafm.cli.bench.{options.benchmark or 'suite'}")
    arguments = {name: x for name, x in vars(options).items() if name not in ("run", "benchmark", "json")}
    if options.benchmark:
        del arguments["out"]  # only the suite writes a file
    try:
        result = benchmark.run(**arguments)
    except torch.OutOfMemoryError as error:
        alone = ", or leave the baseline out with --alone" if arguments.get("alone") is False else ""
        raise UsageError(f"The GPU is out of memory. Choose a smaller --batch{alone}.") from error
    print(json.dumps(result, indent=2) if options.json else benchmark.describe(result))
