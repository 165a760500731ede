"""Print the results of GenEval's and DPG-Bench's scorers as the paper's tables, in Markdown.

PE says whether the prompts were expanded, and CFG gives the guidance scale.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results",
        nargs="+",
        type=Path,
        metavar="RESULTS",
        help="a folder from `cafm sample` that holds geneval.jsonl or dpg.txt, or such a file",
    )


def run(options: argparse.Namespace) -> None:
    from cafm.evaluation.benchmarks import rows_in

    rows = [row for path in options.results for row in rows_in(path.expanduser())]
    for benchmark in dict.fromkeys(row.benchmark for row in rows):
        cells = [row.cells for row in rows if row.benchmark == benchmark]
        lines = [list(cells[0]), *([_plain(text) for text in row.values()] for row in cells)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        print(
            f"{benchmark}\n",
            *(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines),
            "",
            sep="\n",
        )


def _plain(text: str) -> str:
    return "".join(f"\\{character}" if character in "\\|<*[`" else character for character in text)
