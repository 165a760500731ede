"""Show the components, with their parameters and defaults, or the shipped gin files."""

import argparse

from cafm.cli.options import add_import_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `cafm list`."""
    parser.add_argument(
        "kind",
        nargs="?",
        metavar="KIND",
        help="one kind, such as network; one component; or gin, for the shipped files",
    )
    parser.add_argument("--markdown", action="store_true", help="print the manual's component reference")
    add_import_argument(parser)


def run(options: argparse.Namespace) -> None:
    """Print the components."""
    from cafm.cli.catalogue import as_markdown, as_text, gin_files

    if options.kind == "gin":
        print(gin_files())
    else:
        print(as_markdown(options.kind) if options.markdown else as_text(options.kind))
