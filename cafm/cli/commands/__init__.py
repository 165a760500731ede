"""One module per command, each with `add_arguments(parser)` and `run(options)`.

They import torch inside `run` only, which keeps `cafm --help` instant.
"""

import argparse
from pathlib import Path


def add_gin_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gin",
        action="append",
        required=True,
        type=Path,
        metavar="FILE",
        help="a gin file; later ones override earlier ones",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="override a macro or a binding, e.g. STEPS=1000 or DATA=/some/path",
    )
