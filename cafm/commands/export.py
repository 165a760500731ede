"""Write a run's generator for SiT's or JiT's own scripts, or for diffusers' ZImagePipeline."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="RUN", type=Path, help="a run's folder, a model file or a checkpoint")
    add("--format", choices=("sit", "jit", "diffusers"), required=True)
    add("--out", type=Path, metavar="PATH", help="a file or a folder (default: in RUN/export)")
    add("--overwrite", action="store_true", help="replace an earlier export")
    add("--pipeline", metavar="MODEL", help="where a Z-Image run's VAE and text encoder now are")
    add("--unused-channels", action="store_true", help="double SiT's output channels, as its release does")


def run(options: argparse.Namespace) -> None:
    from cafm.export import export

    file, usage = export(
        options.model,
        options.format,
        options.out,
        options.unused_channels,
        options.overwrite,
        options.pipeline,
    )
    print(f"Wrote {file}\n{usage}")
