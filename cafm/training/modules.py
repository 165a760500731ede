"""The user's Python files behind a run, and their copies beside its `config.gin`."""

import hashlib
import sys
from collections.abc import Mapping
from pathlib import Path

from cafm.config.config import Config
from cafm.core.registry import components
from cafm.evaluation.identity import normalized_source, source_files
from cafm.training.folder import ELSEWHERE
from cafm.utils.errors import require
from cafm.utils.files import copy_file


def copied_modules(config: Config) -> list[Path]:
    """List the files that a run copies: every imported module in a folder from which a gin file imports one."""
    homes = {s.folder.resolve() for s in config.imports.values() if (s.folder / f"{s.module}.py").is_file()}
    found = []
    for name, module in list(sys.modules.items()):
        source = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        if source.name == f"{name}.py" and source.parent.resolve() in homes and source.is_file():
            found.append(source)
    return found


def code_digests(config: Config) -> dict[str, str]:
    """Return, by file name, a digest of each file that defines a part of the run or is copied into its folder."""
    used = [components()[name].cls for name in config.references & components().keys()]
    files = {file for cls in used for base in cls.__mro__ for file in source_files(base)}
    files |= {file.resolve() for file in copied_modules(config)}
    return {file.name: code_digest(*(other for other in files if other.name == file.name)) for file in files}


def code_digest(*files: Path) -> str:
    """Return a digest of Python files, in which comments and formatting do not count."""
    return hashlib.sha256("\0".join(sorted(map(normalized_source, files))).encode()).hexdigest()


def require_room(folder: Path, config: Config, recorded: Mapping[str, str]) -> None:
    """Refuse a folder in which a copy would replace a file that the run did not write."""
    for source, copy in _outdated_copies(folder, config):
        require(
            not copy.exists() or recorded.get(copy.name) == code_digest(copy),
            f"{copy} is not this run's copy of {source}, which would replace it. Move it away. {ELSEWHERE}",
        )


def copy_modules(folder: Path, config: Config, step: int) -> None:
    """Copy the modules. The code that trained the run up to `step` is kept under another name."""
    for source, copy in _outdated_copies(folder, config):
        if step and copy.exists() and code_digest(copy) != code_digest(source):
            copy.replace(copy.with_name(f"{copy.name}.until-step-{step}"))
        copy_file(source, copy)


def _outdated_copies(folder: Path, config: Config) -> list[tuple[Path, Path]]:
    pairs = [(source, folder / source.name) for source in copied_modules(config)]
    return [(old, new) for old, new in pairs if not new.is_file() or new.read_bytes() != old.read_bytes()]
