"""Command-line options that several commands share. Like the commands, they import torch only on use."""

import argparse
import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from cafm.utils.errors import UsageError, import_failure, missing_module


def positive(text: str) -> int:
    """Convert an argument that must be a whole number above 0."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def user_path(text: str) -> Path:
    """Convert an argument to a path. A shell does not expand the ~ of `--out=~/x`, so this does."""
    return Path(text).expanduser()


def add_gin_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--gin` and `--set`."""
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


def add_import_argument(parser: argparse._ActionsContainer) -> None:
    """Add `--import`, whose modules `main` imports before it runs the command."""
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or .py file that registers components of your own",
    )


def import_modules(names: Iterable[str]) -> None:
    """Import modules by their name, which may be in the working directory, or by the path of a .py file."""
    for name in names:
        file = user_path(name) if name.endswith(".py") else None
        sys.path.append(str(file.parent.resolve() if file else Path.cwd()))
        try:
            import_module(file.stem if file else name)
        except ModuleNotFoundError as error:
            if missing := missing_module(error):
                raise UsageError(f"--import {name} failed: there is no module {missing}.") from error
            raise UsageError(f"{import_failure(name, error)}.") from error
