"""Reads the state dicts of other projects, whatever they are wrapped in."""

import argparse
import pickle
import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cafm.core.contracts.family import Checkpoint
from cafm.utils.errors import UsageError, require

ENTRIES = ("model_ema1", "ema", "model", "state_dict")  # in order of preference
SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


def mark_as_export(content: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Attach a trainer's arguments to an export's content, in a place that `load_state_dict` ignores."""
    result: Any = OrderedDict(content)
    result._metadata = {"cafm": arguments}
    return result


def read_torch_file(path: Path) -> Checkpoint:
    """Read a PyTorch file's weights and its trainer's arguments, without running any code in it."""
    content = _load(path)
    arguments = _export_mark(content)
    if isinstance(content, dict):
        arguments = content.get("args", arguments)
        content = next((content[name] for name in ENTRIES if isinstance(content.get(name), dict)), content)
    require(
        isinstance(content, dict) and content and all(isinstance(v, Tensor) for v in content.values()),
        f"{path} is no state dict, and has none under {', '.join(ENTRIES)}.",
    )
    if not isinstance(arguments, dict):
        arguments = vars(arguments) if isinstance(arguments, argparse.Namespace) else {}
    return Checkpoint(path, strip_wrappers(content), arguments, _saved_as(path))


def is_export(path: Path, in_default_place: bool) -> bool:
    """Whether `cafm export` wrote this file, so that a later export may replace it."""
    try:
        if _saved_as(path) != "archive":  # someone has saved it again, by its path
            return False
        # An export of cafm 0.1.0 bears no mark, so it is known only as a state dict in the default place.
        return _export_mark(_load(path)) is not None or (in_default_place and bool(read_torch_file(path)))
    except UsageError:
        return False


def _export_mark(content: Any) -> Any:
    metadata = getattr(content, "_metadata", None)
    return metadata.get("cafm") if isinstance(metadata, dict) else None


def _load(path: Path) -> Any:
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # trainers save their arguments
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        if isinstance(error, PermissionError):
            raise
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise UsageError(
                f"{path} holds a Python object ({found[1]}), and loading it could run code. "
                "Where it was made, save the state dict alone."
            ) from None
        require(
            path.suffix.lower() in SUFFIXES,
            f"{path} is no checkpoint. Give a run's folder, or a file of weights ({', '.join(SUFFIXES)}).",
        )
        raise UsageError(
            f"{path} is damaged, or is no PyTorch checkpoint. Copy or download it again."
        ) from None


def _saved_as(path: Path) -> str:
    """Return the file name that torch.save recorded. It is "archive" if torch was given an open file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()[0].partition("/")[0]
    except (zipfile.BadZipFile, IndexError):  # torch's older format
        return ""


def strip_wrappers(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Remove from the tensors' names what DDP and compilation have added."""
    return {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}
