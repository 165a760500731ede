"""Write a run's generator for SiT's or JiT's own scripts, or for diffusers' ZImagePipeline."""

import argparse
from pathlib import Path

from cafm.utils.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="RUN", type=Path, help="a run's folder, a model file or a checkpoint")
    add("--format", choices=("sit", "jit", "diffusers"), required=True)
    add("--out", type=Path, metavar="PATH", help="a file or a folder (default: in RUN/export)")
    add("--overwrite", action="store_true", help="replace an earlier export")
    add("--pipeline", metavar="MODEL", help="where a Z-Image run's VAE and text encoder now are")
    add("--unused-channels", action="store_true", help="double SiT's output channels, as its release does")


def run(options: argparse.Namespace) -> None:
    require(options.format == "sit" or not options.unused_channels, "--unused-channels is for --format sit.")

    from cafm.models.export_checkpoint import export_checkpoint
    from cafm.models.export_pipeline import export_pipeline
    from cafm.models.files import read_weights, relocated

    stored = relocated(read_weights(options.model), options.pipeline)
    out = options.out and options.out.expanduser()
    if options.format == "diffusers":
        path, usage = export_pipeline(stored, out, options.overwrite)
    else:
        path, usage = export_checkpoint(
            stored, options.format, out, options.overwrite, options.unused_channels
        )
    print(f"Wrote {path}\n{usage}")
