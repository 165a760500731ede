"""Train what a gin file describes: one run, or a study of several.

Repeating the command resumes it.
"""

import argparse
import logging
from pathlib import Path

from cafm.cli.options import add_gin_arguments, add_import_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `cafm train`."""
    add_gin_arguments(parser)
    add_import_argument(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run's folder (default: runs/<gin file>)")
    parser.add_argument(
        "--accept",
        action="append",
        default=[],
        metavar="INPUT",
        help="resume although this input has changed: DATA, INIT, REFERENCE or a module's file name",
    )


def run(options: argparse.Namespace) -> None:
    """Train, and say where the results are."""
    from cafm.studies.train import train

    folder = train(options.gin, options.set, options.out, options.accept, options.modules)
    logging.getLogger(__name__).info(f"Results are in {folder}")
