"""Remembers which files of a folder cafm wrote, so that it never replaces or removes a user's."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

from cafm.utils.errors import require
from cafm.utils.files import crc32, replacing, write_text

VERSION = 1


class WrittenFiles:
    """A hidden list in `folder` of files and their checksums. A file that has been edited is the user's.

    Where the list is missing or damaged, `looks_ours` decides about the files called `names`.
    """

    def __init__(
        self, folder: Path, kind: str, names: Iterable[str], looks_ours: Callable[[Path], bool]
    ) -> None:
        self.folder, self.path = folder, folder / f".cafm-{kind}.json"
        self.checksums = self._read() or {
            name: [_checksum(folder / name)]
            for name in names
            if (folder / name).is_file() and looks_ours(folder / name)
        }

    def is_ours(self, name: str) -> bool:
        """Whether cafm wrote this file, and nobody has edited it since."""
        path = self.folder / name
        return name in self.checksums and path.is_file() and _checksum(path) in self.checksums[name]

    def require_replaceable(self, names: Iterable[str], origin: str) -> None:
        """Refuse to go on if any of these files is the user's. `origin` names the command in the message."""
        for name in names:
            require(
                not (self.folder / name).exists() or self.is_ours(name),
                f"{self.folder / name} is not from {origin}, or has been edited since. "
                "Move it away, or choose another --out.",
            )

    def expect(self, files: dict[str, Path]) -> None:
        """List new files before they are moved to their names, so that a kill leaves none unlisted."""
        for name, file in files.items():
            present = [_checksum(self.folder / name)] if (self.folder / name).is_file() else []
            self.checksums[name] = [*present, _checksum(file)]
        write_text(self.path, json.dumps({"version": VERSION, "files": self.checksums}) + "\n")

    def write(self, name: str, content: bytes) -> None:
        """Write a file and list it. Call `require_replaceable` first."""
        with replacing(self.folder / name) as partial:
            partial.write_bytes(content)
            self.expect({name: partial})

    def _read(self) -> dict[str, list[str]]:
        try:
            stored = json.loads(self.path.read_bytes())
            require(stored["version"] <= VERSION, f"{self.path} was written by a newer cafm. Upgrade it.")
            files = {name: list(map(str, sums)) for name, sums in stored["files"].items()}
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return {}
        return {
            name: sums for name, sums in files.items() if not (Path(name).anchor or ".." in Path(name).parts)
        }


def _checksum(path: Path) -> str:
    return f"{path.stat().st_size}:{crc32(path):08x}"
