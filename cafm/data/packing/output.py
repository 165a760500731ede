"""The folder that a pack writes: its lock, its receipts, and which of its files are the pack's own."""

import json
import re
import shutil
import sqlite3
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from cafm.data.checksums import HEADER_BYTES, Checksum, stated_checksum
from cafm.data.manifest import NAME, UNFINISHED, Manifest, Shard
from cafm.data.streams import stream_files
from cafm.utils.errors import UsageError, require
from cafm.utils.files import flush_to_disk, write_text

UNREADABLE, SKIPPED = "unreadable.txt", "skipped.txt"
WORK_FILES = re.compile(rf"lock|scratch|{NAME}|\d+\.json|\..*")  # all that a pack keeps in UNFINISHED
PARTIAL_FILES = re.compile(rf"\.\d+\.partial\.({NAME}|{UNREADABLE})")  # left by a killed pack of version 1


@dataclass
class Receipt:
    """What went into a finished shard."""

    count: int
    bytes: int
    checksum: str
    source: str  # a checksum of the items that it was made of
    labels: dict[str, int]  # samples by class number
    unreadable: list[str]
    skipped: list[str]


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder, self.work = folder, folder / UNFINISHED
        self.scratch = self.work / "scratch"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder and empty `scratch`. Only a pack that can be continued leaves traces."""
        created, finished = not self.folder.exists(), False
        require(
            created or self._is_free(),
            f"{self.folder} exists and is not an empty folder. Choose a new folder for the shards.",
        )
        self.work.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.work / "lock").acquire(blocking=False)
        except Timeout:
            raise UsageError(f"Another command is packing into {self.folder}.") from None
        with lock:
            try:
                self._remove_leftovers()
                yield
                finished = True
            except sqlite3.OperationalError as error:
                raise UsageError(
                    f"The list of images cannot be written to {self.folder}: {error}."
                ) from error
            finally:
                resumable = (self.work / NAME).exists() and not finished
                shutil.rmtree(self.scratch if resumable else self.work, ignore_errors=True)
                if created and not any(self.folder.iterdir()):
                    self.folder.rmdir()

    def shard(self, number: int) -> Path:
        return self.folder / f"shard-{number:06}.tar"

    def finished(self, number: int) -> Receipt | None:
        """The receipt of a shard that an earlier command wrote, if both are still sound."""
        shard, file = self.shard(number), self._receipt_file(number)
        if not _is_taken(shard):
            return None
        require(file.exists(), _not_ours(shard))
        try:
            receipt = _unsealed(file)
        except (ValueError, KeyError, TypeError):
            return None
        with shard.open("rb") as opened:
            require(stated_checksum(opened.read(HEADER_BYTES)) == receipt.checksum, _not_ours(shard))
        with suppress(UsageError):
            deque(stream_files(Shard(str(shard), checksum=receipt.checksum)), maxlen=0)
            return receipt
        return None

    def add_shard(self, number: int, partial: Path, receipt: Receipt) -> None:
        """The receipt comes first, because it is what marks the shard as this pack's own."""
        shard, file = self.shard(number), self._receipt_file(number)
        require(file.exists() or not _is_taken(shard), _not_ours(shard))
        flush_to_disk(partial)
        shard.unlink(missing_ok=True)
        values = asdict(receipt)
        write_text(file, json.dumps({"receipt": values, "seal": _seal(values)}))
        partial.replace(shard)

    def has_shard_beyond(self, count: int) -> bool:
        return any(int(file.stem) >= count for file in self.work.glob("[0-9]*.json"))

    def add_list(self, name: str, entries: Iterable[str]) -> None:
        lines = sorted(entry.replace("\n", "\\n").replace("\r", "\\r") + "\n" for entry in entries)
        if lines:
            self._publish(name, "".join(lines).encode(errors="backslashreplace"))

    def add_manifest(self, manifest: Manifest) -> None:
        manifest.write(self.scratch / NAME)
        self._publish(NAME, (self.scratch / NAME).read_bytes())

    def _publish(self, name: str, data: bytes) -> None:
        """A kill leaves the partial file in `scratch`, where the next command removes it."""
        partial, target = self.scratch / name, self.folder / name
        require(not _is_taken(target) or target.read_bytes() == data, _not_ours(target))
        partial.write_bytes(data)
        flush_to_disk(partial)
        partial.replace(target)

    def _is_free(self) -> bool:
        """Whether the folder is empty but for hidden files, or holds an earlier pack."""
        if not self.folder.is_dir():
            return False
        if self.work.is_dir() and not all(WORK_FILES.fullmatch(path.name) for path in self.work.iterdir()):
            return False
        if (self.work / NAME).exists() or (self.folder / NAME).exists():
            return True
        return all(path.name.startswith(".") for path in self.folder.iterdir())

    def _remove_leftovers(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        for path in self.folder.iterdir():
            if PARTIAL_FILES.fullmatch(path.name):
                path.unlink()

    def _receipt_file(self, number: int) -> Path:
        return self.work / f"{number}.json"


def _seal(values: object) -> str:
    checksum = Checksum()
    checksum.add_values(values)
    return str(checksum)


def _unsealed(file: Path) -> Receipt:
    stored = json.loads(file.read_bytes())
    if stored["seal"] != _seal(stored["receipt"]):
        raise ValueError("the receipt is damaged")
    return Receipt(**stored["receipt"])


def _is_taken(path: Path) -> bool:
    return path.exists() or path.is_symlink()


def _not_ours(path: Path) -> str:
    return (
        f"{path} was not written by this pack, and would be overwritten. Move it away and repeat the command."
    )
