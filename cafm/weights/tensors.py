"""Moves tensors into and out of modules, whether those are plain, wrapped, sharded or still on the meta device."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cafm.errors import UsageError
from cafm.randomness import seeded

CPU = torch.device("cpu")


def plain_name(name: str) -> str:
    """A tensor's name as it is in every layout."""
    return name.replace(".wrapped_stage", "")


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): tensor for name, tensor in module.state_dict().items()}


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")  # importing DTensor would cost a single process most of a second


def local(tensor: Any) -> Tensor:
    """This rank's part, sharing its memory."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def gathered(module: nn.Module, keep: bool = True) -> dict[str, Tensor]:
    """Whole copies on the CPU. Every rank must call this; those without `keep` get nothing."""
    tensors: dict[str, Any] = tensors_of(module)
    whole = ((name, t.full_tensor() if is_sharded(t) else t) for name, t in tensors.items())
    return {name: tensor.to(CPU, copy=True).contiguous() for name, tensor in whole if keep}


def construct(cls: type, build: Callable[[], nn.Module]) -> nn.Module:
    """Build on the meta device if the network can fill all of its tensors one by one later."""
    if _initializes(cls):
        with torch.device("meta"):
            network = build()
        if {name for name, _ in network.named_buffers()} <= network.state_dict().keys():
            return network
    return build()


def _initializes(cls: Any) -> bool:
    """Whether it has our `initialize(name, tensor)`, and not some other method of that name."""
    parameters = list(inspect.signature(cls.initialize).parameters) if hasattr(cls, "initialize") else []
    return parameters[1:] == ["name", "tensor"]


def cast(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Unlike `module.to(dtype)`, this leaves complex buffers complex."""
    return module.double() if dtype == torch.float64 else module.float()


def allocate(network: nn.Module, device: torch.device) -> None:
    if any(parameter.is_meta for parameter in network.parameters()):
        network.to_empty(device=device)
    else:
        network.to(device)


def fresh_value(network: Any, name: str, like: Tensor, *position: int | str) -> Tensor | None:
    """A tensor's initial value, the same on every rank; None if the constructor has set it already."""
    if not _initializes(type(network)):
        return None
    value = torch.empty(like.shape, dtype=like.dtype)
    with seeded(CPU, *position, name):
        network.initialize(name, value)
    return value


@torch.no_grad()
def assign(target: Any, value: Tensor) -> None:
    """Copy a whole tensor into `target`, or this rank's part of it into a shard."""
    if is_sharded(target):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
    local(target).copy_(local(value))


def require_match(path: Path, given: Mapping[str, Tensor], expected: Mapping[str, Tensor], what: str) -> None:
    reshaped = [
        f"{name} is {tuple(given[name].shape)} instead of {tuple(tensor.shape)}"
        for name, tensor in expected.items()
        if name in given and given[name].shape != tensor.shape
    ]
    problems = {
        "missing": [name for name in expected if name not in given],
        "unexpected": [name for name in given if name not in expected],
        "of another shape": reshaped,
    }
    if lines := [f"  {kind}: {abridged(names)}" for kind, names in problems.items() if names]:
        raise UsageError("\n".join([f"The tensors in {path} do not fit {what}.", *lines]))


def abridged(names: Iterable[str], most: int = 6) -> str:
    names = list(names)
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
