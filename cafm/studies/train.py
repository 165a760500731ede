"""`cafm.train`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cafm.config.config import Config
from cafm.parallel.world import joined
from cafm.studies.plan import is_study
from cafm.studies.study import train_study
from cafm.training.run import train_run
from cafm.utils.errors import UsageError

Files = str | Path | Sequence[str | Path]


def train(
    gin: Files,
    overrides: Sequence[str] | Mapping[str, Any] = (),
    out: str | Path | None = None,
    accept: str | Sequence[str] = (),
    modules: str | Sequence[str] = (),
) -> Path:
    """Train what gin files describe, a single run or a study, and return its folder.

    A run that was stopped resumes, and one that is complete is left as it is. Under `torchrun`, every
    process calls this.

    gin: one file or several, of which later ones win. Shipped files such as "gin/small/fm.gin" are found anywhere.
    overrides: texts such as "STEPS=100", as for `--set`, or a dictionary such as {"STEPS": 100}.
    out: the folder; by default `runs/` and the files' names.
    accept: inputs, such as "DATA", with which to resume although their content has changed.
    modules: names of modules, or .py files, that register components. They count as the gin files' `import` lines.

    Raises `UsageError` for a mistake in the configuration, and for a run that diverges. On a signal, it saves
    a checkpoint and raises `KeyboardInterrupt`.
    """
    files = [gin] if isinstance(gin, str | Path) else list(gin)
    if isinstance(overrides, str):
        raise UsageError("overrides must be a list or a dictionary. Give the folder as out=.")
    if isinstance(overrides, Mapping):
        overrides = [f"{name}={value}" for name, value in overrides.items()]
    config = Config.load(files, overrides, [modules] if isinstance(modules, str) else modules)
    folder = Path(out).expanduser() if out else Path("runs", "+".join(map(_run_name, files)))
    with joined() as world:
        start = train_study if is_study(config) else train_run
        start(config, folder, world, accept=[accept] if isinstance(accept, str) else accept)
    return folder


def _run_name(file: str | Path) -> str:
    """Name a run after its file. gin/small/fm.gin gives small-fm, since gin/toy/fm.gin needs a folder of its own."""
    parts = Path(file).with_suffix("").parts
    return "-".join(parts[1:]) if parts[:1] == ("gin",) and len(parts) > 1 else Path(file).stem
