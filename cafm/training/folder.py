"""A run's folder: the names of its files, and its one configuration."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cafm.config.config import Config
from cafm.config.syntax import Key
from cafm.config.usage import differences
from cafm.evaluation.scores import DamagedScores, Scores
from cafm.models.files import MODEL_FILE
from cafm.utils.errors import UsageError, require
from cafm.utils.files import write_text

CONFIG_FILE = "config.gin"
METRICS_FILE = "metrics.jsonl"
SCORES_FILE = "scores.json"
BEST_MODEL_FILE, BEST_SCORES_FILE = "best.safetensors", "best.json"
SUMMARY_FILE = "summary.json"
START_SCORES_FILE = "start.json"
INPUTS_FILE = "inputs.json"
RESULTS_FILE = "results.csv"  # a study's
CHECKPOINTS = "checkpoints"
_HEADER = "# Written by cafm. To repeat this run: cafm train --gin=THIS_FILE --out ANOTHER_FOLDER\n\n"
ELSEWHERE = "Choose another folder with --out."


def saved_config(folder: Path) -> Config | None:
    """The configuration of the run in `folder`, if one has got far enough to leave anything."""
    require(not folder.is_file(), f"{folder} is a file. {ELSEWHERE}")
    path = folder / CONFIG_FILE
    results = [
        *(folder / name for name in (MODEL_FILE, METRICS_FILE, SCORES_FILE, SUMMARY_FILE, RESULTS_FILE)),
        *(folder / name for name in (BEST_MODEL_FILE, BEST_SCORES_FILE)),
        *folder.glob(f"{CHECKPOINTS}/[!.]*"),
    ]
    has_results = any(result.exists() and result.stat().st_size for result in results)
    others = [path, folder / INPUTS_FILE, folder / START_SCORES_FILE, *folder.glob("samples/*.png")]
    config = read_config(folder)
    require(
        config or not (has_results or any(file.exists() for file in others)),
        f"{folder} holds files of something else, or its {CONFIG_FILE} is damaged. {ELSEWHERE}",
    )
    return config if has_results else None


def read_config(folder: Path) -> Config | None:
    """Its `config.gin`, if cafm wrote that."""
    path = folder / CONFIG_FILE
    ours = path.is_file() and path.read_bytes().startswith(_HEADER.strip().encode())
    return Config.load([path]) if ours else None


def require_same_run(folder: Path, saved: Config, current: Config, ignored: Iterable[Key] = ()) -> None:
    """Refuse other settings than the saved ones. `ignored` are those that only say where an input lies."""
    if changes := differences(saved, current, ignored):
        lines = "".join(f"\n  {change}" for change in changes[:12])
        raise UsageError(
            f"{folder} holds a run with another configuration. {ELSEWHERE} To continue that run as it began, "
            f"give --gin={folder / CONFIG_FILE}.{lines}"
        )


def write_config(folder: Path, config: Config) -> None:
    write_text(folder / CONFIG_FILE, _HEADER + config.text())


def set_results_aside(folder: Path) -> None:
    """Make a finished run unfinished again. Its scores stay, under a name that says which step they are from."""
    if (summary := read_summary(folder)) and (folder / SCORES_FILE).exists():
        (folder / SCORES_FILE).replace(folder / f"scores-step-{summary['steps']:09d}.json")
    for outdated in (SUMMARY_FILE, SCORES_FILE):
        (folder / outdated).unlink(missing_ok=True)


def set_comparisons_aside(folder: Path, step: int) -> None:
    """Rename what later scores would be compared with, and remove the preview of `step` to have it drawn again."""
    for path in (folder / name for name in (START_SCORES_FILE, BEST_SCORES_FILE, BEST_MODEL_FILE)):
        if path.exists():
            path.replace(path.with_stem(f"{path.stem}-until-step-{step}"))
    preview_path(folder, step).unlink(missing_ok=True)


def read_scores(path: Path) -> Scores | None:
    """None if they are missing or damaged, and so need measuring again."""
    try:
        return Scores.load(path) if path.is_file() else None
    except DamagedScores:
        return None


def preview_path(folder: Path, step: int) -> Path:
    return folder / "samples" / f"step-{step:09d}.png"


def read_summary(folder: Path) -> dict[str, Any] | None:
    """Present once a run has finished. A damaged one counts as missing, and repeating the run writes it again."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        summary = json.loads((folder / SUMMARY_FILE).read_bytes())
        require(summary["format"] <= 1, f"{folder} was written by a newer cafm. Upgrade to use it.")
        if isinstance(summary["steps"], int) and isinstance(summary["seconds"], int | float):
            return summary
    return None


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    write_text(folder / SUMMARY_FILE, json.dumps({"format": 1, **summary}, indent=1) + "\n")
