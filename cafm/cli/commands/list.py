"""Show the components, with their parameters and defaults."""

import argparse

from cafm.cli.options.model import add_import_argument, import_modules


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", metavar="KIND", help="one kind, such as network, or one component")
    parser.add_argument("--markdown", action="store_true", help="write the component reference")
    add_import_argument(parser)


def run(options: argparse.Namespace) -> None:
    from cafm.cli.catalogue import as_markdown, as_text

    import_modules(options)
    print((as_markdown if options.markdown else as_text)(options.kind))
