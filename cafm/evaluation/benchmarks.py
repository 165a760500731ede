"""Reads what the scorers of GenEval and DPG-Bench write, as rows of the paper's Tables 5 and 6."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

from cafm.evaluation.sampling.prompts import PER_PROMPT, read_json_lines
from cafm.evaluation.sampling.record import SamplingRecord
from cafm.utils.errors import require
from cafm.utils.files import read_text, require_not_url

GENEVAL = {
    "single_object": "Single Obj.",
    "two_object": "Two Obj.",
    "color_attr": "Color Attr.",
    "position": "Position",
    "counting": "Counting",
    "colors": "Colors",
}
DPG = ("global", "entity", "attribute", "relation", "other")
RESULTS = ("geneval.jsonl", "dpg.txt", "dpg/dpg-bench_*_results.txt")  # the last is the scorer's default
# DPG-Bench's scorer skips the first row of its questions, on which others of this prompt depend.
NEVER_SCORED = "partiprompts97.png"
# By default each of the scorer's processes puts its own start time in the file's name.
ONE_FILE = "If its processes wrote several files, give it --res-path FOLDER/dpg.txt."


def read_results(paths: Iterable[Path]) -> dict[str, list[dict[str, str]]]:
    """Read scorers' files, or folders of `cafm sample` that hold them, into rows for each benchmark."""
    tables = defaultdict(list)
    for path in paths:
        require_not_url(path)
        require(path.exists(), f"{path} does not exist.")
        files = [file for name in RESULTS for file in sorted(path.glob(name))] if path.is_dir() else [path]
        require(files, f"{path} holds none of {', '.join(RESULTS)}. Run the scorer, or name its file.")
        for file in files:
            dpg = file.suffix != ".jsonl"
            tables["DPG-Bench" if dpg else "GenEval"].append(_row(file, dpg))
    return tables


def _row(file: Path, dpg: bool) -> dict[str, str]:
    images, scores = _dpg(file) if dpg else _geneval(file)
    folder = file.absolute().parent
    if folder.name == "dpg" and not SamplingRecord.read(folder):
        folder = folder.parent
    if not (record := SamplingRecord.read(folder)):
        return {"Method": str(file), "CFG": "?", **scores, "Images": str(images)}
    # Both scorers silently skip missing images, and DPG-Bench's also skips those on which it fails.
    skipped = dpg and (folder / "dpg" / NEVER_SCORED).exists() and NEVER_SCORED not in read_text(file)
    remedy = f"Run the scorer again. {ONE_FILE}" if dpg else "Run the scorer again."
    require(
        images == record.count - (PER_PROMPT if skipped else 0),
        f"{file} scores {images:,} images, but {folder} has {record.count:,}. {remedy}",
    )
    w = record.protocol["guidance"]
    return {"Method": folder.name, "CFG": "No" if w == 1 else f"{w:g}", **scores, "Images": str(images)}


def _geneval(file: Path) -> tuple[int, dict[str, str]]:
    """The number of images and the scores. The file has a JSON line with a verdict for each image."""
    rows = read_json_lines(file, {"tag": str, "correct": bool, "prompt": str})
    verdicts = defaultdict(list)
    for row in rows:
        verdicts[row["tag"]].append(row["correct"])
    missing = [tag for tag in GENEVAL if tag not in verdicts]
    require(not missing, f"{file} has no images of {', '.join(missing)}, so there is no overall score.")
    scores = {title: fmean(verdicts[tag]) for tag, title in GENEVAL.items()}
    scores["Overall"] = fmean(scores.values())  # over tasks, not images
    expanded = not all(row["prompt"].startswith("a photo of ") for row in rows)
    return len(rows), {"PE": "Yes" if expanded else "No", **{name: f"{x:.2f}" for name, x in scores.items()}}


def _dpg(file: Path) -> tuple[int, dict[str, str]]:
    """The number of images and the scores. The file has a line for each prompt, then a summary."""
    lines, _, summary = read_text(file).partition("L1 category scores:")
    found = dict(re.findall(r"^\s*(\w+|DPG-Bench score): (\d+(?:\.\d+)?)$", summary, re.MULTILINE))
    tiles = [scores.count(",") - 1 for scores in re.findall(r"\.png((?:, [\d.e-]+)+)$", lines, re.MULTILINE)]
    require(
        tiles or found,
        f"`cafm table` reads what the scorers of GenEval (.jsonl) and DPG-Bench (.txt) write, and {file} "
        "is neither. A study writes its own table, results.txt.",
    )
    titles = {name: name.title() for name in DPG} | {"DPG-Bench score": "Overall"}
    missing = [name for name in titles if name not in found]
    require(
        not missing,
        f"{file} lacks {', '.join(missing)}. Give the results of a finished DPG-Bench run. {ONE_FILE}",
    )
    require(set(tiles) == {PER_PROMPT}, f"{file} does not score four tiles a prompt. Use --pic-num 4.")
    return sum(tiles), {title: f"{float(found[name]):.2f}" for name, title in titles.items()}
