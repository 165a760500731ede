"""Reads the state dicts of other projects, whatever they are wrapped in."""

import argparse
import pickle
import re
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cafm.core.registry import components
from cafm.utils.errors import UsageError, require

ENTRIES = ("model_ema1", "ema", "model", "state_dict")  # in order of preference
SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|net\.)+|(?<=\.)_orig_mod\.")


@dataclass(frozen=True)
class TorchFile:
    tensors: dict[str, Tensor]
    arguments: dict[str, Any]  # its trainer's, if it has them
    saved_as: str  # torch.save records the file's stem, or "archive" if it was given an open file
    exported: bool  # whether it bears the mark of `cafm export`


def marked(content: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """An export's content with its trainer's arguments attached, where `load_state_dict` overlooks them."""
    result: Any = OrderedDict(content)
    result._metadata = {"cafm": arguments}
    return result


def read_torch_file(path: Path) -> TorchFile:
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # both trainers save their arguments
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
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
    metadata = getattr(content, "_metadata", None)
    arguments = mark = metadata.get("cafm") if isinstance(metadata, dict) else None
    if isinstance(content, dict):
        arguments = content.get("args", mark)
        content = next((content[name] for name in ENTRIES if isinstance(content.get(name), dict)), content)
    require(
        isinstance(content, dict) and content and all(isinstance(v, Tensor) for v in content.values()),
        f"{path} is no state dict, and has none under {', '.join(ENTRIES)}.",
    )
    arguments = vars(arguments) if isinstance(arguments, argparse.Namespace) else arguments
    return TorchFile(content, arguments if isinstance(arguments, dict) else {}, _saved_as(path), bool(mark))


def _saved_as(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()[0].partition("/")[0]
    except (zipfile.BadZipFile, IndexError):  # torch's older format
        return ""


def unwrapped(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without what DDP, compilation and JiT's trainer add to the names."""
    return {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}


def recognize(path: Path, tensors: dict[str, Tensor]) -> dict[str, Any] | None:
    """The registered network that has such tensors, in the form of `Spec.to_json`."""
    for name, component in components("network").items():
        try:
            arguments = component.cls.recognize(tensors) if "recognize" in vars(component.cls) else None  # type: ignore[attr-defined]
        except (KeyError, ValueError) as error:
            raise UsageError(f"{path} looks like a {name}, but is incomplete: {error}.") from None
        if arguments is not None:
            return {"component": name, "module": component.cls.__module__, "arguments": arguments}
    return None
