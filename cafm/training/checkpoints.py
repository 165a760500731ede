"""Saves a run's checkpoints in the background, and finds the one to resume from.

A checkpoint is written under a hidden name, and renamed once its manifest is in place.
"""

import hashlib
import logging
import os
import shutil
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from cafm.parallel.world import World, cpu_group
from cafm.training.checkpoint_files import Progress, find_damage, read_manifest, state_file, write_manifest
from cafm.training.folder import (
    CHECKPOINTS,
    checkpoint_path,
    finished_checkpoint,
    saved_checkpoints,
    set_aside,
)
from cafm.utils import nested
from cafm.utils.errors import UsageError, require

FILE_BYTES = 256 << 20  # the writer holds two more copies of one file while it writes it
logger = logging.getLogger(__name__)
warnings.filterwarnings("ignore", "torch.distributed is disabled")  # said at every single-process save


class Checkpoints:
    """The checkpoints of the run in `folder`, of which the newest `keep` stay. All ranks use it together."""

    def __init__(self, folder: Path, world: World, keep: int) -> None:
        self.folder, self.world, self.keep = folder, world, keep
        self.partial = folder / CHECKPOINTS / ".partial"
        self.resources = ExitStack()
        # The writer's collectives run in a thread, and would deadlock on a group that training also uses.
        self.group: Any = self.resources.enter_context(cpu_group()) if world.size > 1 else None
        self.thread = self.resources.enter_context(ThreadPoolExecutor(1))
        self.step: int | None = None  # of the latest save
        self.pending: Future[None] | None = None

    def latest(self) -> Progress | None:
        """Return the progress of the newest checkpoint that is whole. Newer, damaged ones are set aside."""
        world, folder = self.world, self.folder / CHECKPOINTS
        damaged: list[Path] = []
        for saved in reversed(world.on_first(saved_checkpoints, self.folder)):
            path = folder / saved.name  # another node may reach the folder by another path
            faults = list(filter(None, world.together(partial(find_damage, path, world.rank, world.size))))
            if not faults:
                world.on_first(set_aside, damaged, "damaged")
                return Progress(**read_manifest(path)["progress"])
            logger.warning(f"The checkpoint {path} is damaged: {faults[0]}.")
            damaged.append(path)
        require(not damaged, f"No checkpoint in {folder} is whole. Remove that folder to start again.")
        return None

    def save(
        self,
        progress: Progress,
        state: dict[str, Tensor],
        rest: Any,
        shards: int,
        afterwards: Callable[[], None],
    ) -> None:
        """Copy this rank's share of `state` to host memory, and write it in the background.

        `rest` is this rank's nested state, which is written at once. Every `shards` ranks hold one copy of
        `state` between them, and the copies divide the work. The first rank calls `afterwards` when the files are safe.
        """
        self.wait()
        self.step = progress.step
        self.world.on_first(self._remove_partial)
        content = nested.to_bytes({"ranks": self.world.size, **rest})
        digests = self.world.gather(hashlib.sha256(content).digest())
        is_own = self.world.first or digests[self.world.rank] != digests[0]
        self.world.together(lambda: self._write_state(content) if is_own else None)
        files, owners = _plan_files(state, shards, copies=self.world.size // shards)
        share = {name: t for name, t in state.items() if owners[name] == self.world.rank // shards}
        writer = dcp.HuggingFaceStorageWriter(str(self.partial), files, save_distributed=True)
        writing = dcp.async_save(
            share, storage_writer=writer, process_group=self.group, no_dist=self.group is None
        )
        self.pending = self.thread.submit(self._finish, writing, asdict(progress), afterwards)

    def wait(self, only_if_done: bool = False) -> None:
        """Wait for the background save, and raise its failure on every rank."""
        pending = self.pending
        if pending and (not only_if_done or all(self.world.gather(pending.done()))):
            self.pending = None
            self.world.together(pending.result)

    def close(self) -> None:
        """Let a save that is under way finish, also when the run has failed."""
        self.resources.close()

    def _finish(self, writing: Any, progress: dict[str, Any], afterwards: Callable[[], None]) -> None:
        try:
            writing.result()
            if self.world.first:
                self._commit(progress)
                afterwards()
        except (OSError, dcp.CheckpointException) as error:
            causes = [cause for cause, _ in getattr(error, "failures", {}).values()] or [error]
            if not isinstance(causes[0], OSError):
                raise RuntimeError(f"Saving a checkpoint failed: {error}") from error
            raise self._failure(causes[0]) from error

    def _write_state(self, content: bytes) -> None:
        path = state_file(self.partial, self.world.rank)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise self._failure(error) from error

    def _failure(self, cause: OSError) -> UsageError:
        self._remove_partial()
        return UsageError(
            f"Cannot save in {self.folder}: {cause.strerror}. Earlier checkpoints are intact. "
            "Make room and repeat the command."
        )

    def _commit(self, progress: dict[str, Any]) -> None:
        """Give the new checkpoint its name, and only then remove old ones."""
        write_manifest(self.partial, progress)
        self.partial.rename(checkpoint_path(self.folder, progress["step"]))
        _flush_folder(self.partial.parent)
        for old in saved_checkpoints(self.folder)[: -self.keep]:
            if old != finished_checkpoint(self.folder):
                old.rename(self.partial)  # first, so that a kill never leaves half of one under a proper name
                shutil.rmtree(self.partial)

    def _remove_partial(self) -> None:
        shutil.rmtree(self.partial, ignore_errors=True)


def _plan_files(state: dict[str, Tensor], shards: int, copies: int) -> tuple[dict[str, int], dict[str, int]]:
    """Choose for each tensor the number of its file, from 1, and the copy of the state that writes it."""
    files, owners = {}, {}
    loads = [0] * copies  # the bytes that each copy writes
    for name, tensor in sorted(state.items(), key=lambda item: -item[1].nbytes):
        owners[name] = owner = loads.index(min(loads))
        files[name] = 1 + loads[owner] // (FILE_BYTES * shards)
        loads[owner] += tensor.nbytes
    return files, owners


def _flush_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
