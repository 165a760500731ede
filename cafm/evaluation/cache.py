"""Digests of content, and a cache of tensors that are stored under them."""

import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cafm.models.integrity import checksum
from cafm.parallel.share import Share, from_every_rank
from cafm.utils.files import CachedDigest, cache_folder, remove_partial_files, replacing

VERSION = 1

log = logging.getLogger(__name__)


def digest(*parts: object) -> str:
    """Compute the SHA-256 of tensors' content, and of any other part's text."""
    running = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            running.update(f"{part.dtype}{tuple(part.shape)}".encode())
            running.update(part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        else:
            running.update(f"{part}\0".encode(errors="surrogatepass"))  # JSON can hold half of an emoji
    return running.hexdigest()


def digest_of_files(paths: Sequence[Path]) -> str:
    """Compute a digest of the files' bytes, whatever their names. It is cached by their sizes and dates."""
    cached = CachedDigest("files", paths)
    if all(from_every_rank(known := cached.read())):
        return str(known)
    mine = [paths[i] for span in Share.of(len(paths), 1).spans() for i in span]
    with ThreadPoolExecutor() as pool:
        total = sum(pool.map(_hash_as_number, mine))  # a sum, so that neither order nor ranks matter
    return cached.write(digest(sum(from_every_rank(total))))


def load(key: str) -> dict[str, Tensor] | None:
    """Return what `save` stored, or None unless all ranks find it whole: they must take the same path."""
    tensors = None
    with suppress(OSError, SafetensorError), safe_open(_entry(key), "pt") as file:
        found = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        tensors = found if (file.metadata() or {}).get("checksum") == checksum(found) else None
    return tensors if all(from_every_rank(tensors is not None)) else None


def save(key: str, tensors: Mapping[str, Tensor]) -> None:
    """Store tensors from one process of each node. A cache that cannot be written gives only a warning."""
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return
    path, tensors = _entry(key), {name: tensor.contiguous().cpu() for name, tensor in tensors.items()}
    try:
        remove_partial_files(path.parent)
        with replacing(path, private=True) as partial:  # features can reveal the data
            save_file(tensors, partial, {"checksum": checksum(tensors)})
    except (OSError, SafetensorError) as error:
        log.warning(
            "Nothing could be cached in %s (%s). Set CAFM_CACHE to another folder.", path.parent, error
        )


def _entry(key: str) -> Path:
    return cache_folder() / f"evaluation-v{VERSION}" / f"{key[:32]}.safetensors"


def _hash_as_number(path: Path) -> int:
    with path.open("rb") as file:
        return int.from_bytes(hashlib.file_digest(file, "sha256").digest())
