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
    from cafm.evaluation.benchmarks import read_results
    from cafm.evaluation.reports import markdown_table

    for benchmark, rows in read_results(path.expanduser() for path in options.results).items():
        print(f"{benchmark}\n\n{markdown_table(rows)}\n")
