"""A run's folder: the names of its files, and its one configuration."""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

from cafm.config.config import Config
from cafm.config.syntax import Key
from cafm.config.usage import differences
from cafm.errors import UsageError, require
from cafm.files import write_text
from cafm.weights.files import MODEL_FILE

CONFIG_FILE = "config.gin"
METRICS_FILE = "metrics.jsonl"
SCORES_FILE = "scores.json"
BEST_MODEL_FILE, BEST_SCORES_FILE = "best.safetensors", "best.json"
SUMMARY_FILE = "summary.json"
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
    config = read_config(folder)
    require(
        config or not (has_results or path.exists()), f"{folder} holds files of something else. {ELSEWHERE}"
    )
    return config if has_results else None


def read_config(folder: Path) -> Config | None:
    """Its `config.gin`, if cafm wrote that."""
    path = folder / CONFIG_FILE
    ours = path.is_file() and path.read_bytes().startswith(_HEADER.strip().encode())
    return Config.load([path]) if ours else None


def require_same_run(folder: Path, saved: Config, current: Config) -> None:
    changes = differences(saved, current)
    before, now = (config.resolve(config.bindings[Key("", "Run", "steps")]) for config in (saved, current))
    if now < before:
        changes.append(f"STEPS was {before} and is now {now}, but it may only grow")
    if changes:
        lines = "".join(f"\n  {change}" for change in changes[:12])
        raise UsageError(f"{folder} holds a run with another configuration. {ELSEWHERE}{lines}")


def begin(folder: Path, config: Config) -> None:
    """Write `config.gin`, with a copy of each module that lay beside a gin file for it to import."""
    for outdated in (SUMMARY_FILE, SCORES_FILE):
        (folder / outdated).unlink(missing_ok=True)
    write_text(folder / CONFIG_FILE, _HEADER + config.text())
    homes = {s.folder.resolve() for s in config.imports.values() if (s.folder / f"{s.module}.py").is_file()}
    for name, module in list(sys.modules.items()):  # the imported modules' own neighbours too
        source = Path(vars(module).get("__file__") or "") if hasattr(module, "__dict__") else Path()
        if source.name == f"{name}.py" and source.parent.resolve() in homes - {folder.resolve()}:
            shutil.copyfile(source, folder / source.name)


def preview_path(folder: Path, step: int) -> Path:
    return folder / "samples" / f"step-{step:09d}.png"


def read_summary(folder: Path) -> dict[str, Any] | None:
    """Present once a run has finished."""
    path = folder / SUMMARY_FILE
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    write_text(folder / SUMMARY_FILE, json.dumps({"format": 1, **summary}, indent=1) + "\n")
