"""The folder that a pack writes: its lock, its receipts, and which of its files are the pack's own."""

import json
import os
import re
import shutil
import sqlite3
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from cafm.data.checksums import read_checksum
from cafm.data.manifest import NAME, UNFINISHED, Manifest, Shard
from cafm.data.streams import stream_files
from cafm.utils.errors import UsageError, require
from cafm.utils.files import flush_to_disk, json_digest, remove_partial_files, replacing, write_text

UNREADABLE, SKIPPED = "unreadable.txt", "skipped.txt"
WORK_FILES = re.compile(rf"lock|scratch|{NAME}|\d+\.json|\..*")  # all that a pack keeps in UNFINISHED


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
    """The folder of a pack. Until the pack is finished, its subfolder `work` holds the receipts."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.work = folder, folder / UNFINISHED
        self.scratch = self.work / "scratch"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder and empty `scratch`. After a failure, only what is needed to continue stays."""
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
                shutil.rmtree(self.scratch, ignore_errors=True)
                self.scratch.mkdir()
                remove_partial_files(self.folder, recursive=False)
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
        """Return the path of the shard with this number."""
        return self.folder / f"shard-{number:06}.tar"

    def finished(self, number: int) -> Receipt | None:
        """Return the receipt of a shard that an earlier command wrote, unless either is damaged."""
        shard, file = self.shard(number), self._receipt_file(number)
        if not os.path.lexists(shard):
            return None
        _require_ours(shard, file.exists())
        try:
            stored = json.loads(file.read_bytes())
            receipt = Receipt(**stored["receipt"])
            if stored["seal"] != json_digest(stored["receipt"]):
                return None
        except (ValueError, KeyError, TypeError):
            return None
        with shard.open("rb") as opened:
            _require_ours(shard, read_checksum(opened) == receipt.checksum)
        with suppress(UsageError):
            deque(stream_files(Shard(str(shard), checksum=receipt.checksum)), maxlen=0)  # verifies it
            return receipt
        return None

    def add_shard(self, number: int, partial: Path, receipt: Receipt) -> None:
        """Move a written shard into place, after the receipt that marks it as this pack's own."""
        shard, file = self.shard(number), self._receipt_file(number)
        _require_ours(shard, file.exists())
        flush_to_disk(partial)
        shard.unlink(missing_ok=True)
        write_text(file, json.dumps({"receipt": asdict(receipt), "seal": json_digest(asdict(receipt))}))
        partial.replace(shard)

    def has_shard_beyond(self, count: int) -> bool:
        """Whether an earlier command wrote more than `count` shards."""
        return any(int(file.stem) >= count for file in self.work.glob("[0-9]*.json"))

    def add_list(self, name: str, entries: Iterable[str]) -> None:
        """Write the sorted entries one a line, if there are any."""
        lines = sorted(entry.replace("\n", "\\n").replace("\r", "\\r") + "\n" for entry in entries)
        if lines:
            path, data = self.folder / name, "".join(lines).encode(errors="backslashreplace")
            _require_ours(path, path.is_file() and path.read_bytes() == data)
            with replacing(path) as partial:
                partial.write_bytes(data)

    def add_manifest(self, manifest: Manifest) -> None:
        """Write the manifest, which finishes the pack."""
        _require_ours(self.folder / NAME, ours=False)
        manifest.write(self.folder / NAME)

    def _is_free(self) -> bool:
        """Whether the folder is empty but for hidden files, or holds an earlier pack."""
        if not self.folder.is_dir():
            return False
        if self.work.is_dir() and not all(WORK_FILES.fullmatch(path.name) for path in self.work.iterdir()):
            return False
        if (self.work / NAME).exists() or (self.folder / NAME).exists():
            return True
        return all(path.name.startswith(".") for path in self.folder.iterdir())

    def _receipt_file(self, number: int) -> Path:
        return self.work / f"{number}.json"


def _require_ours(path: Path, ours: bool) -> None:
    """Refuse to overwrite a file, if there is one, unless it is known to be `ours`."""
    require(
        ours or not os.path.lexists(path),
        f"{path} was not written by this pack, and would be overwritten. Move it away and repeat the command.",
    )
