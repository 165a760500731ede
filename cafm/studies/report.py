"""A study's table, `results.csv` and figures."""

import csv
import logging
import statistics
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from cafm.evaluation import Scores
from cafm.evaluation.reports import report_files, spreadsheet
from cafm.evaluation.scores import aligned, differences, with_spread
from cafm.studies.plan import Job
from cafm.studies.settings import Study
from cafm.training.experiment import Experiment
from cafm.training.folder import METRICS_FILE, RESULTS_FILE, SCORES_FILE, preview_path, read_summary
from cafm.training.logs import read_metrics
from cafm.training.previews import preview_count, real_picture
from cafm.utils.errors import UsageError, suggest
from cafm.utils.files import read_text, remove_partial_files
from cafm.utils.pictures import is_image

TABLE, CURVES, SAMPLES = "results.txt", "curves.png", "samples.png"
REPORT_FILES = (RESULTS_FILE, TABLE, CURVES, SAMPLES)
FINISHED = "finished"
HELD_OUT = "real (held out)"
MAY_VARY = ("sampler", "guidance", "interval", "channels")  # shown as columns where runs differ in them
logger = logging.getLogger(__name__)


@dataclass
class Outcome:
    run: str
    group: str
    status: str = FINISHED
    numbers: dict[str, float] = field(default_factory=dict)
    scores: Scores | None = None
    metrics: list[dict[str, float]] = field(default_factory=list)
    preview: Path | None = None

    @classmethod
    def read(cls, job: Job, study_folder: Path, failure: str | None) -> "Outcome":
        folder = study_folder / job.name
        metrics = read_metrics(folder / METRICS_FILE)
        if failure or not (summary := read_summary(folder)):
            return cls(job.name, job.group, failure or "unfinished", metrics=metrics)
        scores = Scores.load(folder / SCORES_FILE) if (folder / SCORES_FILE).exists() else None
        losses = {n: v for row in metrics for n, v in row.items() if n.endswith("/loss") and v is not None}
        numbers = {
            **(scores.values if scores else losses),
            "steps": summary["steps"],
            "seconds": summary["seconds"],
        }
        preview = preview_path(folder, summary["steps"])
        return cls(
            job.name, job.group, FINISHED, numbers, scores, metrics, preview if preview.exists() else None
        )


def report(
    study: Study,
    outcomes: list[Outcome],
    held_out: Scores | None,
    first: Experiment,
    folder: Path,
    device: torch.device,
) -> None:
    from cafm.studies import figures  # matplotlib is slow to import

    rows = outcomes + ([Outcome(HELD_OUT, HELD_OUT, FINISHED, held_out.values, held_out)] if held_out else [])
    groups = _comparable_groups(rows)
    parts = _comparable_parts(groups)
    text = "\n\n".join(filter(None, [*map(_table, parts), _why_apart(parts), study.note])).strip()
    print(f"\n{text}\n")

    files = {RESULTS_FILE: _spreadsheet(rows), TABLE: f"{text}\n".encode(errors="backslashreplace")}
    logged = {name for row in rows for numbers in row.metrics for name in numbers}
    for name in {*study.curves} - logged - {*Study.curves}:
        logger.warning(f"Study.curves: no run has logged {name}.{suggest(name, logged)}")
    curves = {group: [m.metrics for m in members] for group, members in groups.items() if group != HELD_OUT}
    files[CURVES] = figures.curves(curves, study.curves)
    if panels := _previews(groups):
        count = first.execution.previews or preview_count(first.data, device)
        real = {"real": real_picture(first.data, count)} if is_image(first.data.info.shape) else {}
        files[SAMPLES] = figures.side_by_side(real | panels)

    remove_partial_files(folder, recursive=False)
    written = report_files(folder, "study", REPORT_FILES, begun=True)
    written.require_replaceable(files, "this study")
    for name, content in files.items():
        written.write(name, content)


def finished_runs(folder: Path) -> list[Path]:
    """In the study's order; none if `folder` is no study's."""
    if not (path := folder / RESULTS_FILE).is_file():
        return []
    try:
        rows = list(csv.DictReader(read_text(path).splitlines()))
    except csv.Error as error:
        raise UsageError(f"{path} is damaged ({error}). Delete it, and repeat the study's command.") from None
    runs = {run.name: run for run in folder.iterdir() if run.is_dir()}
    return [run for row in rows if (run := runs.get(row.get("run", ""))) and read_summary(run)]


def _previews(groups: dict[str, list[Outcome]]) -> dict[str, Image.Image]:
    """For each group, the first of its runs' last previews that can be read."""
    pictures: dict[str, Image.Image] = {}
    for group, members in groups.items():
        for path in (member.preview for member in members if member.preview and group not in pictures):
            try:
                pictures[group] = Image.open(path).convert("RGB")
            except (OSError, SyntaxError):
                logger.warning(f"{path} is damaged, so {SAMPLES} leaves it out.")
    return pictures


def _grouped(rows: list[Outcome]) -> dict[str, list[Outcome]]:
    groups: dict[str, list[Outcome]] = defaultdict(list)
    for row in rows:
        groups[row.group].append(row)
    return groups


def _columns(rows: list[Outcome]) -> tuple[list[str], dict[str, dict[str, Any]]]:
    """The numbers' names, and the circumstances of scoring in which the rows differ."""
    names = dict.fromkeys(name for row in rows for name in row.numbers)
    return sorted(names, key=lambda name: name in ("steps", "seconds")), differences(_scores(rows))


def _scores(rows: list[Outcome]) -> dict[str, Scores]:
    return {row.run: row.scores for row in rows if row.scores}


def _comparable_groups(rows: list[Outcome]) -> dict[str, list[Outcome]]:
    """The seeds that may be averaged. A group that was not scored alike is split, and names its seeds."""
    groups: dict[str, list[Outcome]] = {}
    for group, members in _grouped(rows).items():
        subgroups = _gathered([[member] for member in members], vary=())
        for seeds in subgroups:
            numbers = ",".join(member.run.rpartition("-seed=")[2] for member in seeds)
            name = group if len(subgroups) == 1 else f"{group}-seed={numbers}"
            groups[name] = [replace(member, group=name) for member in seeds]
    return groups


def _comparable_parts(groups: dict[str, list[Outcome]]) -> list[list[Outcome]]:
    """Runs scored against different references, say, get separate tables."""
    return _gathered(list(groups.values()), MAY_VARY)


def _gathered(sets: list[list[Outcome]], vary: tuple[str, ...]) -> list[list[Outcome]]:
    """Join those sets whose scores differ in no circumstance but `vary`."""
    parts: list[list[Outcome]] = []
    for members in sets:
        fitting = next((part for part in parts if not differences(_scores(part + members), vary)), None)
        if fitting is None:
            parts.append(list(members))
        else:
            fitting += members
    return parts


def _why_apart(parts: list[list[Outcome]]) -> str:
    if len(parts) == 1:
        return ""
    causes = differences(_scores([row for part in parts for row in part]), MAY_VARY)
    return f"These tables cannot be compared: their scores differ in {', '.join(causes)}."


def _spreadsheet(rows: list[Outcome]) -> bytes:
    names, varied = _columns(rows)
    lines: list[list[Any]] = [["run", *names, *varied, "status"]]
    for row in rows:
        settings = (values.get(row.run, "") for values in varied.values())
        lines.append([row.run, *(row.numbers.get(name, "") for name in names), *settings, row.status])
    return spreadsheet(lines)


def _table(rows: list[Outcome]) -> str:
    names, varied = _columns(rows)
    lines = [["run", *names, *varied, ""]]
    for group, members in _grouped(rows).items():
        settings = (next((str(by[m.run]) for m in members if m.run in by), "") for by in varied.values())
        lines.append([group, *(_cell(name, members) for name in names), *settings, _remark(members)])
    circumstances = [] if varied else [f"({scores.summary()})" for scores in _scores(rows).values()][:1]
    return "\n".join([aligned(lines), *circumstances])


def _cell(name: str, members: list[Outcome]) -> str:
    values = [member.numbers[name] for member in members if name in member.numbers]
    if not values:
        return ""
    return f"{statistics.fmean(values):,.0f}" if name in ("steps", "seconds") else with_spread(values)


def _remark(members: list[Outcome]) -> str:
    failed = [member.status for member in members if member.status != FINISHED]
    if not failed:
        return ""
    return failed[0] if len(members) == 1 else f"{len(failed)} of {len(members)} {failed[0]}"
