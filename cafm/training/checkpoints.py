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
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from cafm.models.files import EXTRAS
from cafm.parallel.world import World, cpu_group
from cafm.training.folder import CHECKPOINTS
from cafm.utils.errors import UsageError, require
from cafm.utils.files import write_text
from cafm.utils.precision import CPU

FORMAT = 1
MANIFEST = "manifest.json"
FINISHED = (
    "finished"  # an empty file in the checkpoint that a run was last extended from, which is never removed
)
FILE_BYTES = 256 << 20  # the writer holds two more copies of one file while it writes it
_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")
_UNREADABLE = (ValueError, KeyError, TypeError, AttributeError)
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
            faults = list(filter(None, self.world.together(partial(_fault, path, self.world))))
            if not faults:
                self.world.on_first(lambda: [set_aside(path, "damaged") for path in damaged])
                return Progress(**_read_manifest(path)["progress"])
            logger.warning(f"The checkpoint {path} is damaged: {faults[0]}.")
            damaged.append(path)
        require(not names, f"No checkpoint in {self.folder} is whole. Remove that folder to start again.")
        return None

    def load(self, step: int, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Fill `state` in place, whichever layout saved it. Returns the extras that the run keeps for exports."""
        reader = _reader(self._path(step))
        stored = reader.read_metadata().state_dict_metadata
        # cafm 0.1.0 dropped the statistics of D's frozen BatchNorms, which keep their constructor's values.
        state = {name: t for name, t in state.items() if name in stored or not name.endswith(_STATISTICS)}
        changed = [name for name, t in state.items() if getattr(stored.get(name), "size", None) != t.shape]
        require(not changed, f"{self._path(step)} was saved from other networks: {changed[:1]} differs.")
        extras = _empty_tensors(stored, EXTRAS)
        dcp.load(state | extras, storage_reader=reader, process_group=self.group, no_dist=self.group is None)
        return extras

    def save(
        self, progress: Progress, state: dict[str, Tensor], shards: int, afterwards: Callable[[], None]
    ) -> None:
        """Copy this rank's share of `state` to host memory, and write it in the background.

        Every `shards` ranks hold one copy of the state between them, and the copies divide the work.
        The first rank calls `afterwards` when the files are safe.
        """
        self.wait()
        self.step = progress.step
        unfinished = self.folder / ".partial"
        self.world.on_first(lambda: shutil.rmtree(unfinished, ignore_errors=True))
        files, owners = _divide(state, shards, copies=self.world.size // shards)
        share = {name: t for name, t in state.items() if owners[name] == self.world.rank // shards}
        writer = dcp.HuggingFaceStorageWriter(str(unfinished), files, save_distributed=True)
        writing: Any = dcp.async_save(
            share, storage_writer=writer, process_group=self.group, no_dist=self.group is None
        )
        manifest = {"format": FORMAT, "progress": asdict(progress)}

        def finish() -> None:
            with self._reporting_failure(unfinished):
                writing.result()
                if self.world.first:
                    self._commit(unfinished, manifest)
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

    def _commit(self, unfinished: Path, manifest: dict[str, Any]) -> None:
        files = {path.name: _checksum(path) for path in sorted(unfinished.glob("*.safetensors"))}
        write_text(unfinished / MANIFEST, json.dumps(_sealed({**manifest, "files": files})))
        unfinished.rename(self._path(manifest["progress"]["step"]))
        _flush_folder(self.folder)
        finished = finished_checkpoint(self.folder.parent)
        for old in [path for path in self._saved()[: -self.keep] if path != finished]:
            old.rename(unfinished)  # first, so that a kill never leaves half of one under a proper name
            shutil.rmtree(unfinished)

    @contextmanager
    def _reporting_failure(self, unfinished: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, dcp.CheckpointException) as error:
            causes = [cause for cause, _ in getattr(error, "failures", {}).values()] or [error]
            if not isinstance(causes[0], OSError):
                raise RuntimeError(f"Saving a checkpoint failed: {error}") from error
            shutil.rmtree(unfinished, ignore_errors=True)
            raise UsageError(
                f"Cannot save in {self.folder.parent}: {causes[0].strerror}. Earlier checkpoints are intact. "
                "Make room and repeat the command."
            ) from error

    def _saved(self) -> list[Path]:
        return saved_checkpoints(self.folder.parent)

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:09d}"


def saved_checkpoints(run_folder: Path) -> list[Path]:
    return sorted((run_folder / CHECKPOINTS).glob("step-" + "[0-9]" * 9))


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def finished_checkpoint(run_folder: Path) -> Path | None:
    """The checkpoint that the run was last extended from."""
    return next(
        (path for path in reversed(saved_checkpoints(run_folder)) if (path / FINISHED).exists()), None
    )


def mark_finished(run_folder: Path, step: int) -> None:
    """Keep the checkpoint of `step`, in place of any that was kept before, so that an extension can be undone."""
    for path in saved_checkpoints(run_folder):
        if step_of(path) == step:
            (path / FINISHED).touch()
        else:
            (path / FINISHED).unlink(missing_ok=True)


def set_aside(checkpoint: Path, reason: str) -> Path:
    """Give a checkpoint a free name that begins with `reason`, under which no run reads or removes it."""
    names = (f"{reason}-{checkpoint.name}{f'-{n}' if n > 1 else ''}" for n in count(1))
    return checkpoint.rename(next(path for path in map(checkpoint.with_name, names) if not path.exists()))


def read_tensors(checkpoint: Path, prefix: str) -> dict[str, Tensor]:
    """Read, whole and in this process alone, the tensors whose names begin with `prefix`, which is removed."""
    fault = _fault(checkpoint, World(CPU))
    require(not fault, f"The checkpoint {checkpoint} is damaged: {fault}. Name an earlier one.")
    reader = _reader(checkpoint)
    tensors = _empty_tensors(reader.read_metadata().state_dict_metadata, prefix)
    dcp.load(tensors, storage_reader=reader, no_dist=True)
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}


def file_checksums(checkpoint: Path) -> dict[str, int]:
    """As the manifest lists them."""
    try:
        return _read_manifest(checkpoint)["files"]
    except (OSError, *_UNREADABLE):
        raise UsageError(f"The checkpoint {checkpoint} is damaged: {MANIFEST} cannot be read.") from None


def _empty_tensors(stored: dict[str, Any], prefix: str) -> dict[str, Tensor]:
    entries = {name: entry for name, entry in stored.items() if name.startswith(prefix)}
    return {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in entries.items()}


def _reader(checkpoint: Path) -> dcp.HuggingFaceStorageReader:
    """Torch would read every .safetensors file in the folder, even the `._` twins that macOS leaves."""
    reader: Any = dcp.HuggingFaceStorageReader(str(checkpoint))
    files = [str(checkpoint / name) for name in file_checksums(checkpoint)]
    reader.fs.ls = lambda _: files
    return reader


def _fault(checkpoint: Path, world: World) -> str | None:
    """What is wrong with the manifest, or with this rank's share of the files."""
    try:
        files = sorted(_read_manifest(checkpoint)["files"].items())[world.rank :: world.size]
        return next(
            (f"{name} has changed" for name, crc in files if _checksum(checkpoint / name) != crc), None
        )
    except PermissionError:  # it may be whole
        raise
    except OSError as error:
        return f"{Path(error.filename or checkpoint).name} cannot be read ({error.strerror})"
    except _UNREADABLE:
        return f"{MANIFEST} cannot be read"


def _divide(state: dict[str, Tensor], shards: int, copies: int) -> tuple[dict[str, int], dict[str, int]]:
    """For each tensor: the number of its file, from 1, and the copy of the state that writes it."""
    files, owners = {}, {}
    loads = [0] * copies  # the bytes that each copy writes
    for name, tensor in sorted(state.items(), key=lambda item: -item[1].nbytes):
        owners[name] = owner = loads.index(min(loads))
        files[name] = 1 + loads[owner] // (FILE_BYTES * shards)
        loads[owner] += tensor.nbytes
    return files, owners


def _sealed(manifest: dict[str, Any]) -> dict[str, Any]:
    """With a checksum of its own, since a changed digit would still be valid JSON."""
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return {**content, "checksum": zlib.crc32(json.dumps(content).encode())}


def _read_manifest(checkpoint: Path) -> dict[str, Any]:
    """Raises one of `_UNREADABLE` if it is damaged. Those of cafm 0.1.0 have no checksum of their own."""
    manifest = json.loads((checkpoint / MANIFEST).read_bytes())
    if manifest.keys() != {"format", "progress", "files"} and manifest != _sealed(manifest):
        raise ValueError
    require(manifest["format"] <= FORMAT, f"{checkpoint} was written by a newer cafm. Upgrade to use it.")
    progress = Progress(**manifest["progress"])
    sound = (
        isinstance(progress.seconds, int | float) and isinstance(progress.data, list) and manifest["files"]
    )
    if not sound or f"step-{progress.step:09d}" not in checkpoint.name:
        raise ValueError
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
