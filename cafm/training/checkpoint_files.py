"""The format of a checkpoint: a PyTorch distributed checkpoint in safetensors files, and a manifest.

The manifest holds the run's progress, and a checksum of every file. Since version 2, `state/` holds what
components and optimizers keep besides: the first rank's, and that of any rank whose state differs.
"""

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from cafm.evaluation.cache import digest
from cafm.utils.errors import UsageError, require
from cafm.utils.files import crc32, write_text

FORMAT = 2
STATE = "state"
MANIFEST = "manifest.json"
_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")
_UNREADABLE = (ValueError, KeyError, TypeError, AttributeError)


@dataclass
class Progress:
    """The part of a run's state that is no tensor. The step fixes schedules, curves and random numbers."""

    step: int = 0
    seconds: float = 0.0  # spent on training steps
    data: list[Any] = field(default_factory=list)  # each rank's position in a stream


def write_manifest(checkpoint: Path, progress: dict[str, Any]) -> None:
    """Complete a checkpoint whose tensors have been written."""
    paths = sorted(checkpoint.rglob("*.safetensors"))
    files = {path.relative_to(checkpoint).as_posix(): crc32(path) for path in paths}
    manifest = {"format": FORMAT, "progress": progress, "files": files}
    write_text(checkpoint / MANIFEST, json.dumps(_with_checksum(manifest)))


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    """Read the manifest of a checkpoint in which `find_damage` has found nothing."""
    manifest = json.loads((checkpoint / MANIFEST).read_bytes())
    # Those of cafm 0.1.0 have no checksum of their own.
    if manifest.keys() != {"format", "progress", "files"} and manifest != _with_checksum(manifest):
        raise ValueError
    require(manifest["format"] <= FORMAT, f"{checkpoint} was written by a newer cafm. Upgrade to use it.")
    progress = Progress(**manifest["progress"])
    has_types = isinstance(progress.seconds, int | float) and isinstance(progress.data, list)
    if not (has_types and manifest["files"] and f"step-{progress.step:09d}" in checkpoint.name):
        raise ValueError
    return manifest


def file_checksums(checkpoint: Path) -> dict[str, int]:
    """Return the checksum that the manifest lists for each file."""
    try:
        return read_manifest(checkpoint)["files"]
    except (OSError, *_UNREADABLE):
        raise UsageError(f"The checkpoint {checkpoint} is damaged: {MANIFEST} cannot be read.") from None


def checkpoint_digest(checkpoint: Path) -> str:
    """Identify a checkpoint by its content."""
    return digest(sorted(file_checksums(checkpoint).values()))


def find_damage(checkpoint: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """Say what is wrong with the manifest or with this rank's share of the files, if anything is."""
    try:
        for name, checksum in sorted(read_manifest(checkpoint)["files"].items())[rank::ranks]:
            if crc32(checkpoint / name) != checksum:
                return f"{name} has changed"
    except PermissionError:  # it may be whole
        raise
    except OSError as error:
        return f"{Path(error.filename or checkpoint).name} cannot be read ({error.strerror})"
    except _UNREADABLE:
        return f"{MANIFEST} cannot be read"
    return None


def state_file(checkpoint: Path, rank: int) -> Path:
    """Return where a rank's nested state lies."""
    return checkpoint / STATE / f"rank-{rank:05d}.safetensors"


def stored_shapes(checkpoint: Path) -> dict[str, torch.Size]:
    """Return the shape of each tensor that a checkpoint holds."""
    return {
        name: entry.size for name, entry in _reader(checkpoint).read_metadata().state_dict_metadata.items()
    }


def _reader(checkpoint: Path) -> Any:
    reader: Any = dcp.HuggingFaceStorageReader(str(checkpoint))
    files = [str(checkpoint / name) for name in file_checksums(checkpoint) if "/" not in name]
    reader.fs.ls = lambda _: files  # torch would read every .safetensors file, even the `._` twins of macOS
    return reader


def read_tensors(checkpoint: Path, prefix: str, state: dict[str, Tensor], group: Any) -> dict[str, Tensor]:
    """Fill `state` in place, and return whole copies of the tensors below `prefix`, without that prefix.

    `group` holds the ranks that read together, or is None for this process alone.
    """
    reader = _reader(checkpoint)
    stored = reader.read_metadata().state_dict_metadata
    # cafm 0.1.0 dropped the statistics of D's frozen BatchNorms, which keep their constructor's values.
    state = {name: t for name, t in state.items() if name in stored or not name.endswith(_STATISTICS)}
    changed = [name for name, t in state.items() if getattr(stored.get(name), "size", None) != t.shape]
    require(not changed, f"{checkpoint} was saved from other networks: {changed[:1]} differs.")
    entries = {name: entry for name, entry in stored.items() if name.startswith(prefix)}
    copies = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in entries.items()}
    dcp.load(state | copies, storage_reader=reader, process_group=group, no_dist=group is None)
    return {name.removeprefix(prefix): tensor for name, tensor in copies.items()}


def _with_checksum(manifest: dict[str, Any]) -> dict[str, Any]:
    """Add a checksum of the manifest itself, since one with a changed digit would still be valid JSON."""
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return {**content, "checksum": zlib.crc32(json.dumps(content).encode())}
