"""Check a run or a study without training it.

Builds everything, tries a batch, the starting weights and the reference where those are set, and prints the
parameters, the number of updates, and the memory and disk needed.
"""

import argparse

from cafm.cli.options import add_gin_arguments, add_import_argument, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `cafm check`."""
    add_gin_arguments(parser)
    add_import_argument(parser)
    parser.add_argument("--ranks", type=positive, default=1, help="how many devices to plan for (default: 1)")


def run(options: argparse.Namespace) -> None:
    """Print the dry run's findings as they come."""
    from cafm.cli.dry_run import dry_run
    from cafm.config.config import Config

    for line in dry_run(Config.load(options.gin, options.set, options.modules), options.ranks):
        print(line, flush=True)
