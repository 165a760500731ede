"""Gathers the results of a study's runs into its table, `results.csv` and figures."""

import csv
import logging
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import torch
from PIL import Image

from cafm.evaluation import reports
from cafm.evaluation.reports import Row
from cafm.evaluation.scores import Scores, differences
from cafm.studies.plan import Job
from cafm.studies.settings import Study
from cafm.training.experiment import Experiment
from cafm.training.folder import METRICS_FILE, RESULTS_FILE, SCORES_FILE, preview_path, read_summary
from cafm.training.inputs import REFERENCE, Inputs
from cafm.training.logs import read_metrics
from cafm.training.previews import preview_count, real_picture
from cafm.utils.errors import UsageError, suggest
from cafm.utils.files import read_text

TABLE, CURVES, SAMPLES = "results.txt", "curves.png", "samples.png"
REPORT_FILES = (RESULTS_FILE, TABLE, CURVES, SAMPLES)
FINISHED = "finished"
HELD_OUT = "real (held out)"
COSTS = ("steps", "seconds")  # of a run's summary
MAY_VARY = ("sampler", "guidance", "interval", "channels")  # shown as columns where runs differ in them
logger = logging.getLogger(__name__)


@dataclass
class Outcome:
    """The results of one run. Runs that differ only in their seed have the same `group`."""

    run: str
    group: str
    status: str = FINISHED
    numbers: dict[str, float] = field(default_factory=dict)
    scores: Scores | None = None
    metrics: list[dict[str, float]] = field(default_factory=list)
    preview: Path | None = None
    accepted: tuple[str, ...] = ()  # the inputs whose content changed while it trained

    @classmethod
    def read(
        cls, job: Job, study_folder: Path, failure: str | None, scores: Scores | None = None
    ) -> "Outcome":
        """Read a run's folder; `scores` replace its own. Without any, its numbers are the last losses."""
        folder = study_folder / job.name
        metrics = read_metrics(folder / METRICS_FILE)
        if failure or not (summary := read_summary(folder)):
            return cls(job.name, job.group, failure or "unfinished", metrics=metrics)
        if not scores and (folder / SCORES_FILE).exists():
            scores = Scores.load(folder / SCORES_FILE)
        losses = {n: v for row in metrics for n, v in row.items() if n.endswith("/loss") and v is not None}
        numbers = (scores.values if scores else losses) | {name: summary[name] for name in COSTS}
        preview = preview_path(folder, summary["steps"])
        changed = (entry["input"] for entry in Inputs.read(folder, job.config).accepted)
        accepted = tuple(name for name in dict.fromkeys(changed) if name != REFERENCE)
        return cls(job.name, job.group, FINISHED, numbers, scores, metrics, preview, accepted)


Groups = dict[str, list[Outcome]]  # for each line of a table, the runs that it averages


def report(
    study: Study,
    outcomes: list[Outcome],
    held_out: Scores | None,
    first: Experiment,
    folder: Path,
    device: torch.device,
) -> None:
    """Print the study's table and write its report. The real samples come from the `first` run's data."""
    if held_out:
        outcomes = [*outcomes, Outcome(HELD_OUT, HELD_OUT, FINISHED, held_out.values, held_out)]
    groups = _group_seeds(outcomes)
    text = f"{_tables(groups)}\n\n{study.note}".strip()
    print(f"\n{text}\n")

    varied = differences(_scores(outcomes))
    rows = [Row({"run": o.run}, [o.numbers], _settings(varied, [o]) | {"status": o.status}) for o in outcomes]
    files = {
        RESULTS_FILE: reports.spreadsheet(rows, COSTS),
        TABLE: f"{text}\n".encode(errors="backslashreplace"),
        CURVES: _plot_curves(groups, study),
    }
    if previews := _previews(groups):
        count = first.execution.previews or preview_count(first.data, device)
        real = {"real": real_picture(first.data, count)} if first.data.has_images else {}
        files[SAMPLES] = reports.plot_pictures(real | previews)
    reports.write_report(reports.report_files(folder, "study", REPORT_FILES, begun=True), files, "this study")


def finished_runs(folder: Path) -> list[Path]:
    """List a study's finished runs in its own order. Any other folder has none."""
    if not (path := folder / RESULTS_FILE).is_file():
        return []
    try:
        rows = list(csv.DictReader(read_text(path).splitlines()))
    except csv.Error as error:
        raise UsageError(f"{path} is damaged ({error}). Delete it, and repeat the study's command.") from None
    runs = {run.name: run for run in folder.iterdir() if run.is_dir()}
    return [run for row in rows if (run := runs.get(row.get("run", ""))) and read_summary(run)]


def _group_seeds(outcomes: list[Outcome]) -> Groups:
    """The seeds that may be averaged. A group that was not scored alike is split, and names its seeds."""
    groups: Groups = {}
    for group in dict.fromkeys(outcome.group for outcome in outcomes):
        parts = _partition({o.run: [o] for o in outcomes if o.group == group}, vary=())
        for part in parts:
            seeds = ",".join(run.rpartition("-seed=")[2] for run in part)
            groups[group if len(parts) == 1 else f"{group}-seed={seeds}"] = list(chain(*part.values()))
    return groups


def _partition(groups: Groups, vary: tuple[str, ...]) -> list[Groups]:
    """Divide the groups into parts, within which the scores' settings differ in nothing but `vary`."""
    parts: list[Groups] = []
    for name, members in groups.items():
        for part in parts:
            if not differences(_scores(*part.values(), members), vary):
                part[name] = members
                break
        else:
            parts.append({name: members})
    return parts


def _tables(groups: Groups) -> str:
    """One table, or several if the runs were scored against different references, for example."""
    tables = [_table(part) for part in _partition(groups, MAY_VARY)]
    if len(tables) > 1:
        causes = ", ".join(differences(_scores(*groups.values()), MAY_VARY))
        tables.append(f"These tables cannot be compared: their scores differ in {causes}.")
    return "\n\n".join(tables)


def _table(groups: Groups) -> str:
    scores = _scores(*groups.values())
    varied = differences(scores)
    rows = [
        Row({"run": name}, [o.numbers for o in seeds], _settings(varied, seeds) | {"": _remarks(seeds)})
        for name, seeds in groups.items()
    ]
    text = reports.text_table(rows, COSTS)
    return f"{text}\n({next(iter(scores.values())).summary()})" if scores and not varied else text


def _scores(*groups: list[Outcome]) -> dict[str, Scores]:
    return {outcome.run: outcome.scores for outcome in chain(*groups) if outcome.scores}


def _settings(varied: dict[str, dict], seeds: list[Outcome]) -> dict[str, object]:
    """The value that these runs have for each setting in `varied`."""
    return {key: next((by[o.run] for o in seeds if o.run in by), "") for key, by in varied.items()}


def _remarks(seeds: list[Outcome]) -> str:
    accepted = dict.fromkeys(name for outcome in seeds for name in outcome.accepted)
    remarks = (_failures(seeds), f"went on after a change of {', '.join(accepted)}" if accepted else "")
    return "; ".join(filter(None, remarks))


def _failures(seeds: list[Outcome]) -> str:
    failed = [outcome.status for outcome in seeds if outcome.status != FINISHED]
    if not failed:
        return ""
    return failed[0] if len(seeds) == 1 else f"{len(failed)} of {len(seeds)} {failed[0]}"


def _plot_curves(groups: Groups, study: Study) -> bytes:
    """A line for each run, in a panel for each of `Study.curves` and for each periodic score."""
    runs = [(name, outcome.metrics) for name, seeds in groups.items() for outcome in seeds]
    logged = reports.keys_of(row for _, metrics in runs for row in metrics)
    for name in {*study.curves} - {*logged} - {*Study.curves}:
        logger.warning(f"Study.curves: no run has logged {name}.{suggest(name, logged)}")
    names = [n for n in study.curves if n in logged] + [n for n in logged if n.startswith("evaluation/")]
    curves = [(name, [(row["step"], [row]) for row in metrics]) for name, metrics in runs]
    return reports.plot_curves(curves, {name: name for name in names}, "step")


def _previews(groups: Groups) -> dict[str, Image.Image]:
    """For each group, the last preview of the first run that has a readable one."""
    pictures: dict[str, Image.Image] = {}
    for group, seeds in groups.items():
        for path in (o.preview for o in seeds if o.preview and o.preview.exists()):
            try:
                pictures[group] = Image.open(path).convert("RGB")
                break
            except (OSError, SyntaxError):
                logger.warning(f"{path} is damaged, so {SAMPLES} leaves it out.")
    return pictures
