"""The frozen weights under a network's adapters.

They are buffers outside the state dict. So optimizers, DDP, FSDP, checkpoints and model files see only what is
trained, and several networks can hold the very same tensors.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

_KEYS = "_base_weights"  # the attribute that lists a module's own


class Slot(NamedTuple):
    """The place of one base weight."""

    name: str  # as `named_buffers` gives it
    module: nn.Module
    key: str

    @property
    def tensor(self) -> Tensor:
        """What the place holds."""
        return self.module.get_buffer(self.key)

    def put(self, tensor: Tensor | None) -> None:
        """Replace what the place holds."""
        self.module._buffers[self.key] = tensor


def freeze(module: nn.Module, key: str) -> None:
    """Make one of a module's own tensors a base weight. It has no values until its `Slot` is given some."""
    placeholder = torch.empty_like(getattr(module, key), device="meta")
    delattr(module, key)
    module.register_buffer(key, placeholder, persistent=False)
    vars(module)[_KEYS] = (*vars(module).get(_KEYS, ()), key)


def base_slots(model: nn.Module) -> list[Slot]:
    """List the base weights of a model. One without adapters has none."""
    return [
        Slot(f"{prefix}.{key}" if prefix else key, module, key)
        for prefix, module in model.named_modules()
        for key in vars(module).get(_KEYS, ())
    ]


def weight_count(model: nn.Module) -> int:
    """Count a model's weights, whether they are parameters or base weights."""
    return sum(p.numel() for p in model.parameters()) + sum(slot.tensor.numel() for slot in base_slots(model))


@contextmanager
def base_set_aside(model: nn.Module) -> Iterator[None]:
    """Hide the base weights inside the block, so that converting the model neither copies nor widens them."""
    held = [(slot, slot.tensor) for slot in base_slots(model)]
    for slot, _ in held:
        slot.put(None)
    try:
        yield
    finally:
        for slot, tensor in held:
            slot.put(tensor)
