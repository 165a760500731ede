"""Builds networks, and names, fills and compares the tensors of their state dicts."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cafm.core.contracts.options import NetworkOptions
from cafm.utils.base_weights import base_set_aside
from cafm.utils.errors import UsageError, abridged
from cafm.utils.precision import CPU
from cafm.utils.randomness import seeded

ADAPTER = "cafm_adapter"  # what peft calls a run's LoRA


def plain_name(name: str) -> str:
    """Return a tensor's name without the parts that compiling, checkpointing, sharding and peft add."""
    return name.replace(".wrapped_stage", "").replace(f".{ADAPTER}", "")


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's state dict, under plain names."""
    return {plain_name(name): tensor for name, tensor in module.state_dict().items()}


def construct(cls: type, build: Callable[[], nn.Module]) -> nn.Module:
    """Call `build`, on the meta device if the network can fill all of its tensors one by one later."""
    if _initializes(cls):
        with torch.device("meta"):
            network = build()
        if {name for name, _ in network.named_buffers()} <= network.state_dict().keys():
            return network
    return build()


def _initializes(cls: Any) -> bool:
    """Whether it has our `initialize(name, tensor)`, and not some other method of that name."""
    initialize = NetworkOptions(cls).initialize
    return callable(initialize) and list(inspect.signature(initialize).parameters)[1:] == ["name", "tensor"]


def cast(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Convert a module to float32 or float64. Unlike `module.to(dtype)`, this leaves complex buffers complex."""
    with base_set_aside(module):
        return module.double() if dtype == torch.float64 else module.float()


def allocate(network: nn.Module, device: torch.device) -> None:
    """Move a network to `device`. One on the meta device gets memory there that is not yet filled."""
    with base_set_aside(network):
        if any(parameter.is_meta for parameter in network.parameters()):
            network.to_empty(device=device)
        else:
            network.to(device)


def readout_of(network: nn.Module) -> tuple[str, ...]:
    """Return the prefixes of the output layer. A plain module may instead have a layer that is called `readout`."""
    prefixes = NetworkOptions(network).readout
    return tuple(prefixes) if isinstance(prefixes, list | tuple) else ()


def fresh_value(network: Any, name: str, like: Tensor, *position: int | str) -> Tensor | None:
    """Draw a tensor's initial value, seeded by `position`. Return None if the constructor has set it already."""
    if not _initializes(type(network)):
        return None
    value = torch.empty(like.shape, dtype=like.dtype)
    with seeded(CPU, *position, name):
        network.initialize(name, value)
    return value


def require_match(path: Path, given: Mapping[str, Tensor], expected: Mapping[str, Tensor], what: str) -> None:
    """Refuse tensors from `path` whose names or shapes are not the expected ones."""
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
