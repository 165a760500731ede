"""Tells whether tensors are still those that were written."""

import hashlib
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cafm.core.registry import find_stored, rebuild
from cafm.core.state_dicts import construct, fresh_value, tensors_of
from cafm.utils.errors import UsageError
from cafm.utils.precision import CPU
from cafm.utils.randomness import seeded

BLOCK = 128  # bytes; this many zeros in a row are no accident of training


def checksum(tensors: Mapping[str, Tensor]) -> str:
    """Return a digest of each tensor's name, type, shape and CRC-32. It is about as fast as reading them."""
    names = sorted(tensors)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        sums = pool.map(lambda name: zlib.crc32(_bytes(tensors[name]).data), names)
    lines = (
        f"{name} {tensors[name].dtype} {tuple(tensors[name].shape)} {crc}\n"
        for name, crc in zip(names, sums, strict=True)
    )
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def zeroed_tensor(tensors: Mapping[str, Tensor], network: dict[str, Any] | None, holes: bool) -> str | None:
    """Find a tensor with zeros that training cannot have left, in a file that has no checksum.

    That is a matrix which starts at random and is now zero or, with `holes`, any that has a stretch of zeros.
    `network` is the card's entry for the network. Returns the tensor's name, or None.
    """
    if all(map(_is_zero, tensors.values())):
        return next(iter(tensors), None)
    if not (network and network["module"].startswith("cafm.")):  # other networks may be sparse on purpose
        return None
    matrices = {name: tensor for name, tensor in tensors.items() if tensor.ndim > 1 and len(tensor) > 1}
    if holes and (torn := next((name for name, matrix in matrices.items() if _has_hole(matrix)), None)):
        return torn
    empty = [name for name, matrix in matrices.items() if _is_zero(matrix)]
    return _first_that_starts_at_random(empty, network) if empty else None


def _first_that_starts_at_random(names: list[str], description: dict[str, Any]) -> str | None:
    try:
        with seeded(CPU, "fresh"):
            network = construct(find_stored(description).cls, lambda: rebuild(description))
    except UsageError:  # loading reports this
        return None
    tensors = tensors_of(network)
    for name in filter(tensors.__contains__, names):
        fresh = fresh_value(network, name, tensors[name])
        if (tensors[name] if fresh is None else fresh).any():
            return name
    return None


def _is_zero(tensor: Tensor) -> bool:
    values = _bytes(tensor)
    return not (values[:BLOCK].any() or values.any())


def _has_hole(matrix: Tensor) -> bool:
    """Whether a matrix has a stretch of zeros. Whole rows do not count, since they may be unused units."""
    return _has_zero_block(matrix) and _has_zero_block(matrix[matrix.flatten(1).any(1)])


def _has_zero_block(tensor: Tensor) -> bool:
    values = _bytes(tensor)
    blocks = values[len(values) % BLOCK :].reshape(-1, BLOCK)
    return not blocks[blocks[:, -1] == 0].any(1).all()  # the last byte of a float holds its exponent


def _bytes(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
