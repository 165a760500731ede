"""Reads and writes tensors alike whether or not FSDP has sharded them."""

from typing import Any

import torch
from torch import Tensor, nn

from cafm.core.state_dicts import tensors_of
from cafm.utils.precision import CPU


def is_sharded(tensor: Tensor) -> bool:
    """Whether FSDP has made a tensor a DTensor."""
    return hasattr(tensor, "placements")  # importing DTensor would cost a single process most of a second


def local(tensor: Any) -> Tensor:
    """Return this rank's part of a tensor, sharing its memory."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def gathered(module: nn.Module, keep: bool = True) -> dict[str, Tensor]:
    """Return whole copies of a module's tensors on the CPU. Every rank must call it; without `keep` it gets none."""
    tensors: dict[str, Any] = tensors_of(module)
    whole = ((name, t.full_tensor() if is_sharded(t) else t) for name, t in tensors.items())
    return {name: tensor.to(CPU, copy=True).contiguous() for name, tensor in whole if keep}


@torch.no_grad()
def assign(target: Any, value: Tensor) -> None:
    """Copy a whole tensor into `target`, or this rank's part of it into a shard."""
    if is_sharded(target):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
    local(target).copy_(local(value))
