"""The files in a run's folder: their names, and how the small ones are read and written."""

import json
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from cafm.config.config import Config
from cafm.config.differences import differences
from cafm.config.syntax import Key
from cafm.evaluation.scores import DamagedScores, Scores
from cafm.models.files import MODEL_FILE
from cafm.training.checkpoint_files import MANIFEST
from cafm.utils.errors import UsageError, require
from cafm.utils.files import write_text

CONFIG_FILE = "config.gin"
METRICS_FILE = "metrics.jsonl"
SCORES_FILE = "scores.json"
BEST_MODEL_FILE, BEST_SCORES_FILE = "best.safetensors", "best.json"
SUMMARY_FILE = "summary.json"
START_SCORES_FILE = "start.json"
COMPARISON_FILE = "comparison.png"
INPUTS_FILE = "inputs.json"
RESULTS_FILE = "results.csv"  # a study's
CHECKPOINTS = "checkpoints"
FINISHED = "finished"  # an empty file that marks the checkpoint which a run was last extended from
BEST_FILES = (BEST_MODEL_FILE, BEST_SCORES_FILE)
_HEADER = "# Written by cafm. To repeat this run: cafm train --gin=THIS_FILE --out ANOTHER_FOLDER\n\n"
ELSEWHERE = "Choose another folder with --out."


def saved_config(folder: Path) -> Config | None:
    """Return the configuration of the run in `folder`, if it has any results. Refuse a folder of other files."""
    require(not folder.is_file(), f"{folder} is a file. {ELSEWHERE}")
    names = (MODEL_FILE, METRICS_FILE, SCORES_FILE, SUMMARY_FILE, RESULTS_FILE, *BEST_FILES)
    results = [*(folder / name for name in names), *folder.glob(f"{CHECKPOINTS}/[!.]*")]
    has_results = any(result.exists() and result.stat().st_size for result in results)
    has_others = any((folder / name).exists() for name in (CONFIG_FILE, INPUTS_FILE, START_SCORES_FILE))
    config = read_config(folder)
    if not config and (has_results or has_others or any(folder.glob("samples/*.png"))):
        raise UsageError(
            f"{folder} holds files of something else, or its {CONFIG_FILE} is damaged. {ELSEWHERE}"
        )
    return config if has_results else None


def read_config(folder: Path) -> Config | None:
    """Return the folder's `config.gin`, if cafm wrote it."""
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
    """Write the folder's `config.gin`."""
    write_text(folder / CONFIG_FILE, _HEADER + config.text())


def set_results_aside(folder: Path) -> None:
    """Make a finished run unfinished again. Its scores stay, under a name that says which step they are from."""
    if (summary := read_summary(folder)) and (folder / SCORES_FILE).exists():
        (folder / SCORES_FILE).rename(_free(folder / f"scores-step-{summary['steps']:09d}.json"))
    for outdated in (SUMMARY_FILE, SCORES_FILE):
        (folder / outdated).unlink(missing_ok=True)


def set_comparisons_aside(folder: Path, step: int) -> None:
    """Rename the start's scores and the best model, which later scores would be compared with.

    The preview of `step` is removed, so that it is drawn again.
    """
    for path in (folder / name for name in (START_SCORES_FILE, *BEST_FILES)):
        if path.exists():
            path.rename(_free(path.with_stem(f"{path.stem}-until-step-{step}")))
    preview_path(folder, step).unlink(missing_ok=True)


def read_scores(path: Path) -> Scores | None:
    """Read scores, or return None if they are missing or damaged and so need measuring again."""
    try:
        return Scores.load(path) if path.is_file() else None
    except DamagedScores:
        return None


def preview_path(folder: Path, step: int) -> Path:
    """Return where the preview of `step` lies."""
    return folder / "samples" / f"step-{step:09d}.png"


def checkpoint_path(folder: Path, step: int) -> Path:
    """Return where the checkpoint of `step` lies."""
    return folder / CHECKPOINTS / f"step-{step:09d}"


def saved_checkpoints(folder: Path) -> list[Path]:
    """List a run's checkpoints, from the oldest to the newest."""
    return sorted((folder / CHECKPOINTS).glob("step-" + "[0-9]" * 9))


def find_checkpoint(location: str, step: int | None = None) -> Path | None:
    """Return the checkpoint that `location` is, or else that run's checkpoint of `step`, by default its last."""
    path = Path(location).expanduser()
    if (path / MANIFEST).is_file():
        return path.resolve()
    saved = [found for found in saved_checkpoints(path) if not step or found == checkpoint_path(path, step)]
    return saved[-1] if saved else None


def finished_checkpoint(folder: Path) -> Path | None:
    """Return the checkpoint that the run was last extended from. It is never removed."""
    return max((path for path in saved_checkpoints(folder) if (path / FINISHED).exists()), default=None)


def set_aside(checkpoints: Iterable[Path], reason: str) -> list[Path]:
    """Give checkpoints free names that begin with `reason`, under which no run reads or removes them."""
    return [path.rename(_free(path.with_name(f"{reason}-{path.name}"))) for path in checkpoints]


def _free(wanted: Path) -> Path:
    """Return `wanted`, or if that exists the same name with a number."""
    numbered = (wanted.with_stem(f"{wanted.stem}-{number}") for number in count(2))
    return next(path for path in chain([wanted], numbered) if not path.exists())


def read_summary(folder: Path) -> dict[str, Any] | None:
    """Read the summary of a finished run. Return None if it is missing or damaged; the run then writes it again."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        summary = json.loads((folder / SUMMARY_FILE).read_bytes())
        require(summary["format"] <= 1, f"{folder} was written by a newer cafm. Upgrade to use it.")
        if isinstance(summary["steps"], int) and isinstance(summary["seconds"], int | float):
            return summary
    return None


def has_ended(summary: dict[str, Any], steps: int) -> bool:
    """Whether a finished run is at its end under STEPS = `steps`, which one that stopped early need not reach."""
    return summary["steps"] == steps or (bool(summary.get("stopped")) and summary["steps"] < steps)


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    """Write the summary, which marks the run as finished."""
    write_text(folder / SUMMARY_FILE, json.dumps({"format": 1, **summary}, indent=1) + "\n")
