"""Write a run's generator in the layout that another project's code loads."""

import argparse
from pathlib import Path

from cafm.cli.options import add_import_argument, user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `cafm export`."""
    add = parser.add_argument
    add("model", metavar="RUN", type=Path, help="a run's folder, a model file or a checkpoint")
    add(
        "--format",
        required=True,
        help="a family's format (see `cafm list family`), or lora for adapters alone",
    )
    add("--out", type=user_path, metavar="PATH", help="a file or a folder (default: in RUN/export)")
    add("--overwrite", action="store_true", help="replace an earlier export")
    add(
        "--pipeline",
        metavar="MODEL",
        help="the new place of a run's VAE and text encoder",
    )
    add("--base", metavar="MODEL", help="the new place of the weights under a LoRA run's adapters")
    add("--unused-channels", action="store_true", help="double the output channels, as some releases do")
    add_import_argument(parser)


def run(options: argparse.Namespace) -> None:
    """Export the model, and say how to load the result."""
    from cafm.models.export import export
    from cafm.models.files import read_weights, relocated
    from cafm.models.lora import with_base_at

    model = with_base_at(relocated(read_weights(options.model), options.pipeline), options.base)
    chosen = {"unused_channels": True} if options.unused_channels else {}
    path, usage = export(model, options.format, options.out, options.overwrite, **chosen)
    print(f"Wrote {path}\n{usage}")
