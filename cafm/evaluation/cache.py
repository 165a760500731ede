"""Results that are computed once and found again by the content that they came from."""

import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from cafm.files import cache_folder, replacing, write_text
from cafm.sampling.share import Share, from_every_rank

VERSION = 1

log = logging.getLogger(__name__)


def digest(*parts: object) -> str:
    """Of tensors' content, and of anything else's text."""
    running = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            running.update(f"{part.dtype}{tuple(part.shape)}".encode())
            running.update(part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        else:
            running.update(f"{part}\0".encode(errors="surrogatepass"))  # JSON can hold half of an emoji
    return running.hexdigest()


def digest_of_files(paths: Sequence[Path]) -> str:
    """Of the files' bytes, whatever their names. They are read again only if a size or date changes."""
    statuses = ((path.absolute(), path.stat()) for path in paths)
    memo = _entry(
        digest(*(f"{path} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}" for path, s in statuses)), "txt"
    )
    if all(from_every_rank(memo.is_file())):
        return memo.read_text()
    mine = [paths[i] for span in Share.of(len(paths), 1).spans() for i in span]
    with ThreadPoolExecutor() as pool:
        total = sum(pool.map(_hash_as_number, mine))  # a sum, so that neither order nor ranks matter
    found = digest(sum(from_every_rank(total)))
    with suppress(OSError):
        write_text(memo, found)
    return found


def recall(key: str) -> dict[str, Tensor] | None:
    """What `remember` stored, if every rank finds it: ranks that went different ways would hang."""
    tensors = None
    with suppress(OSError, SafetensorError):
        tensors = load_file(_entry(key, "safetensors"))
    return tensors if all(from_every_rank(tensors is not None)) else None


def remember(key: str, tensors: Mapping[str, Tensor]) -> None:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return
    path = _entry(key, "safetensors")
    try:
        with replacing(path) as partial:
            save_file({name: tensor.contiguous().cpu() for name, tensor in tensors.items()}, partial)
    except (OSError, SafetensorError) as error:
        log.warning(
            "Nothing could be cached in %s (%s). Set CAFM_CACHE to another folder.", path.parent, error
        )


def _entry(key: str, extension: str) -> Path:
    return cache_folder() / f"evaluation-v{VERSION}" / f"{key[:32]}.{extension}"


def _hash_as_number(path: Path) -> int:
    with path.open("rb") as file:
        return int.from_bytes(hashlib.file_digest(file, "sha256").digest())
