"""Write a run's generator in the layout that another project's code loads."""

import argparse
from pathlib import Path

from cafm.cli.options.model import add_import_argument, import_modules


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="RUN", type=Path, help="a run's folder, a model file or a checkpoint")
    add("--format", required=True, help="one of those that `cafm list family` names")
    add("--out", type=Path, metavar="PATH", help="a file or a folder (default: in RUN/export)")
    add("--overwrite", action="store_true", help="replace an earlier export")
    add("--pipeline", metavar="MODEL", help="where a run's VAE and text encoder now are")
    add("--unused-channels", action="store_true", help="double the output channels, as some releases do")
    add_import_argument(parser)


def run(options: argparse.Namespace) -> None:
    from cafm.models.export import export
    from cafm.models.files import read_weights, relocated

    import_modules(options)
    model = relocated(read_weights(options.model), options.pipeline)
    out = options.out.expanduser() if options.out else None
    chosen = {"unused_channels": True} if options.unused_channels else {}
    path, usage = export(model, options.format, out, options.overwrite, **chosen)
    print(f"Wrote {path}\n{usage}")
