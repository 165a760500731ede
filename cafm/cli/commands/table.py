"""Print the results of GenEval's and DPG-Bench's scorers as the paper's tables, in Markdown.

PE says whether the prompts were expanded, and CFG gives the guidance scale.
"""

import argparse

from cafm.cli.options import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `cafm table`."""
    parser.add_argument(
        "results",
        nargs="+",
        type=user_path,
        metavar="RESULTS",
        help="a folder from `cafm sample` that holds geneval.jsonl or dpg.txt, or such a file",
    )


def run(options: argparse.Namespace) -> None:
    """Print a table for each benchmark."""
    from cafm.evaluation.benchmarks import read_results
    from cafm.evaluation.reports import markdown_table

    for benchmark, rows in read_results(options.results).items():
        print(f"{benchmark}\n\n{markdown_table(rows)}\n")
