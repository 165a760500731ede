"""The `cafm` command."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pkgutil import iter_modules

from cafm import __version__
from cafm.cli import commands
from cafm.cli.options import import_modules
from cafm.utils.errors import UsageError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 after a user's mistake, 128 + N after signal N."""
    options = build_parser().parse_args(arguments)
    _show_messages()
    try:
        import_modules(getattr(options, "modules", ()))
        return options.run(options) or 0
    except UsageError as error:
        print(f"error: {error.message}", file=sys.stderr)
    except OSError as error:
        if error.errno is None:
            raise
        print(f"error: {error.filename or 'a file operation failed'}: {error.strerror}", file=sys.stderr)
    except KeyboardInterrupt as interrupt:
        return 128 + getattr(interrupt, "signal", signal.SIGINT)
    return 2


def build_parser() -> argparse.ArgumentParser:
    """Build the parser, with a subcommand for each module of `cafm.cli.commands`."""
    parser = argparse.ArgumentParser(prog="cafm", description="Continuous Adversarial Flow Models.")
    parser.add_argument("--version", action="version", version=f"cafm {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in iter_modules(commands.__path__):
        command = import_module(f"{commands.__name__}.{found.name}")
        description = command.__doc__ or ""
        subparser = subparsers.add_parser(
            found.name, help=description.splitlines()[0], description=description
        )
        subparser.set_defaults(run=command.run)
        command.add_arguments(subparser)
    return parser


def _show_messages() -> None:
    """Print cafm's log. Under torchrun, the ranks after the first print only errors."""
    logger = logging.getLogger("cafm")
    logger.handlers = [logging.StreamHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
