"""`cafm.train`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cafm.config.config import Config
from cafm.parallel.world import joined
from cafm.studies.plan import is_study
from cafm.studies.study import train_study
from cafm.training.run import train_run

Files = str | Path | Sequence[str | Path]


def train(
    gin: Files, overrides: Sequence[str] | Mapping[str, Any] = (), out: str | Path | None = None
) -> Path:
    """Run or resume what gin files describe, a single run or a study, and return its folder.

    `overrides` are "NAME=VALUE" texts as for `--set`, or a dictionary of names and values.
    """
    files = [gin] if isinstance(gin, str | Path) else list(gin)
    if isinstance(overrides, Mapping):
        overrides = [f"{name}={value}" for name, value in overrides.items()]
    config = Config.load(files, overrides)
    folder = Path(out).expanduser() if out else Path("runs", "+".join(Path(file).stem for file in files))
    with joined() as world:
        (train_study if is_study(config) else train_run)(config, folder, world)
    return folder
