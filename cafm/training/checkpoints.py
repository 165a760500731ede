"""Everything needed to resume, as PyTorch distributed checkpoints in safetensors files.

A checkpoint is written under a hidden name and renamed once its manifest lists every file's checksum.
"""

import json
import logging
import os
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from cafm.errors import UsageError, require
from cafm.files import write_text
from cafm.parallel.world import World, cpu_group
from cafm.training.folder import CHECKPOINTS

FORMAT = 1
MANIFEST = "manifest.json"
FILE_BYTES = 256 << 20  # the writer holds two more copies of one file while it writes it
logger = logging.getLogger(__name__)
warnings.filterwarnings("ignore", "torch.distributed is disabled")  # said at every single-process save


@dataclass
class Progress:
    """The part of a run's state that is no tensor. The step fixes schedules, curves and random numbers."""

    step: int = 0
    seconds: float = 0.0  # spent on training steps
    data: list[Any] = field(default_factory=list)  # each rank's position in a stream


class Checkpoints:
    def __init__(self, run_folder: Path, world: World, keep: int) -> None:
        self.folder, self.world, self.keep = run_folder / CHECKPOINTS, world, keep
        self.resources = ExitStack()
        # The writer's collectives run in a thread, and would deadlock on a group that training also uses.
        self.group: Any = self.resources.enter_context(cpu_group()) if world.size > 1 else None
        self.thread = self.resources.enter_context(ThreadPoolExecutor(1))
        self.step: int | None = None  # of the latest save
        self.pending: Future[None] | None = None

    def latest(self) -> Progress | None:
        """The progress of the newest checkpoint that is whole. Damaged ones are reported and set aside."""
        names = self.world.on_first(lambda: [path.name for path in self._saved()])
        damaged: list[Path] = []
        for path in (self.folder / name for name in reversed(names)):
            faults = [fault for fault in self.world.together(lambda path=path: self._fault(path)) if fault]  # type: ignore[misc]
            if not faults:
                self.world.on_first(lambda: self._set_aside(damaged))
                return Progress(**_read_manifest(path)["progress"])
            logger.warning(f"The checkpoint {path} is damaged: {faults[0]}.")
            damaged.append(path)
        require(not names, f"No checkpoint in {self.folder} is whole. Remove that folder to start again.")
        return None

    def load(self, step: int, state: dict[str, Tensor]) -> None:
        """Fill `state` in place, whichever layout saved it."""
        reader = dcp.HuggingFaceStorageReader(str(self._path(step)))
        stored = reader.read_metadata().state_dict_metadata
        changed = [name for name, t in state.items() if getattr(stored.get(name), "size", None) != t.shape]
        require(not changed, f"{self._path(step)} was saved from other networks: {changed[:1]} differs.")
        dcp.load(state, storage_reader=reader, process_group=self.group, no_dist=self.group is None)

    def save(
        self, progress: Progress, state: dict[str, Tensor], shards: int, afterwards: Callable[[], None]
    ) -> None:
        """Copy this rank's share of `state` to host memory, and write it in the background.

        Every `shards` ranks hold one copy of the state between them, and the copies divide the work.
        The first rank calls `afterwards` when the files are safe.
        """
        self.wait()
        self.step = progress.step
        partial = self.folder / ".partial"
        self.world.on_first(lambda: shutil.rmtree(partial, ignore_errors=True))
        files, owners = _divide(state, shards, copies=self.world.size // shards)
        share = {name: t for name, t in state.items() if owners[name] == self.world.rank // shards}
        writer = dcp.HuggingFaceStorageWriter(str(partial), files, save_distributed=True)
        writing: Any = dcp.async_save(
            share, storage_writer=writer, process_group=self.group, no_dist=self.group is None
        )
        manifest = {"format": FORMAT, "progress": asdict(progress)}

        def finish() -> None:
            with self._reporting_failure(partial):
                writing.result()
                if self.world.first:
                    self._commit(partial, manifest)
                    afterwards()

        self.pending = self.thread.submit(finish)

    def wait(self, only_if_done: bool = False) -> None:
        """Wait for the background save, and raise its failure on every rank."""
        pending = self.pending
        if pending and (not only_if_done or all(self.world.gather(pending.done()))):
            self.pending = None
            self.world.together(pending.result)

    def close(self) -> None:
        """Let a save that is under way finish, also when the run has failed."""
        self.resources.close()

    def _commit(self, partial: Path, manifest: dict[str, Any]) -> None:
        files = {path.name: _checksum(path) for path in sorted(partial.glob("*.safetensors"))}
        write_text(partial / MANIFEST, json.dumps({**manifest, "files": files}))
        partial.rename(self._path(manifest["progress"]["step"]))
        _flush_folder(self.folder)
        for old in self._saved()[: -self.keep]:
            old.rename(partial)  # first, so that a kill never leaves half of one under a proper name
            shutil.rmtree(partial)

    @contextmanager
    def _reporting_failure(self, partial: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, dcp.CheckpointException) as error:
            causes = [cause for cause, _ in getattr(error, "failures", {}).values()] or [error]
            if not isinstance(causes[0], OSError):
                raise RuntimeError(f"Saving a checkpoint failed: {error}") from error
            shutil.rmtree(partial, ignore_errors=True)
            raise UsageError(
                f"Cannot save in {self.folder.parent}: {causes[0].strerror}. Earlier checkpoints are intact. "
                "Make room and repeat the command."
            ) from error

    def _fault(self, path: Path) -> str | None:
        """What is wrong with this rank's share of the files."""
        try:
            files = sorted(_read_manifest(path)["files"].items())[self.world.rank :: self.world.size]
            return next((f"{name} has changed" for name, crc in files if _checksum(path / name) != crc), None)
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        except (ValueError, KeyError):
            return f"{MANIFEST} cannot be read"

    def _set_aside(self, damaged: list[Path]) -> None:
        for path in damaged:
            target = path.with_name(f"damaged-{path.name}")
            shutil.rmtree(target, ignore_errors=True)
            path.rename(target)

    def _saved(self) -> list[Path]:
        return saved_checkpoints(self.folder.parent)

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:09d}"


def saved_checkpoints(run_folder: Path) -> list[Path]:
    return sorted((run_folder / CHECKPOINTS).glob("step-" + "[0-9]" * 9))


def _divide(state: dict[str, Tensor], shards: int, copies: int) -> tuple[dict[str, int], dict[str, int]]:
    """For each tensor: the number of its file, from 1, and the copy of the state that writes it."""
    files, owners = {}, {}
    loads = [0] * copies  # the bytes that each copy writes
    for name, tensor in sorted(state.items(), key=lambda item: -item[1].nbytes):
        owners[name] = owner = loads.index(min(loads))
        files[name] = 1 + loads[owner] // (FILE_BYTES * shards)
        loads[owner] += tensor.nbytes
    return files, owners


def _read_manifest(path: Path) -> dict[str, Any]:
    manifest = json.loads((path / MANIFEST).read_text(encoding="utf-8"))
    require(manifest["format"] <= FORMAT, f"{path} was written by a newer cafm. Upgrade to resume it.")
    return manifest


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _flush_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
