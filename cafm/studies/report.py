"""A study's table, `results.csv` and figures."""

import csv
import io
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch

from cafm.evaluation import Scores
from cafm.evaluation.scores import aligned, as_text, differences, require_comparable
from cafm.files import write_text
from cafm.pictures import is_image
from cafm.studies.plan import Job
from cafm.studies.settings import Study
from cafm.training.experiment import Experiment
from cafm.training.folder import METRICS_FILE, SCORES_FILE, preview_path, read_summary
from cafm.training.logs import read_metrics
from cafm.training.previews import preview_count, real_picture

FINISHED = "finished"
HELD_OUT = "real (held out)"
MAY_VARY = ("sampler", "guidance", "interval", "channels")  # shown as columns where runs differ in them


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
    scored = {row.run: row.scores for row in rows if row.scores}
    require_comparable(scored, MAY_VARY)
    varied = differences(scored)
    names = sorted(
        dict.fromkeys(n for row in rows for n in row.numbers), key=lambda n: n in ("steps", "seconds")
    )

    sheet = io.StringIO()
    writer = csv.writer(sheet, lineterminator="\n")
    writer.writerow(["run", *names, *varied, "status"])
    for row in rows:
        settings = (values.get(row.run, "") for values in varied.values())
        writer.writerow([row.run, *(row.numbers.get(name, "") for name in names), *settings, row.status])
    write_text(folder / "results.csv", sheet.getvalue())

    groups: dict[str, list[Outcome]] = defaultdict(list)
    for row in rows:
        groups[row.group].append(row)
    lines = [["run", *names, *varied, ""]]
    for group, members in groups.items():
        settings = (
            str(next((values[m.run] for m in members if m.run in values), "")) for values in varied.values()
        )
        lines.append([group, *(_cell(name, members) for name in names), *settings, _remark(members)])
    circumstances = [] if varied else [scores.summary() for scores in scored.values()][:1]
    text = "\n".join(filter(None, [aligned(lines), " ", *circumstances, study.note])).replace("\n \n", "\n\n")
    write_text(folder / "results.txt", text.rstrip() + "\n")
    print(f"\n{text}\n")

    curves = {group: [m.metrics for m in members] for group, members in groups.items() if group != HELD_OUT}
    figures.curves(curves, study.curves, folder / "curves.png")
    previews = {
        group: found[0]
        for group, members in groups.items()
        if (found := [m.preview for m in members if m.preview])
    }
    if previews:
        count = first.execution.previews or preview_count(first.data, device)
        real = real_picture(first.data, count) if is_image(first.data.info.shape) else None
        figures.side_by_side(real, previews, folder / "samples.png")


def _cell(name: str, members: list[Outcome]) -> str:
    """The mean over seeds, and their standard deviation."""
    values = [member.numbers[name] for member in members if name in member.numbers]
    if not values or not all(map(math.isfinite, values)):
        return "nan" if values else ""
    mean = statistics.fmean(values)
    if name in ("steps", "seconds"):
        return f"{mean:,.0f}"
    text = as_text(mean)
    decimals = len(text.partition(".")[2])
    return f"{text} ± {statistics.stdev(values):.{decimals}f}" if len(values) > 1 else text


def _remark(members: list[Outcome]) -> str:
    failed = [member.status for member in members if member.status != FINISHED]
    if not failed:
        return ""
    return failed[0] if len(members) == 1 else f"{len(failed)} of {len(members)} {failed[0]}"
