"""Gives a network peft's low-rank adapters (LoRA; Hu et al., 2022), on a frozen base that networks can share."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cafm.core.blocks import likely_blocks
from cafm.core.state_dicts import ADAPTER, plain_name, tensors_of
from cafm.utils.base_weights import Slot, base_slots, freeze
from cafm.utils.errors import import_extra

DOWN, UP = ".lora_A.weight", ".lora_B.weight"  # a layer's weight W acts as W + B·A
BASE_MARK = "lora_base"  # the base's checksum, as a tensor that travels wherever the trained ones do


def adaptable_layers(network: nn.Module) -> list[str]:
    """Name the linear and convolutional layers in the network's blocks."""
    inside = {layer for block in likely_blocks(network) for layer in block.modules()}
    return [
        name
        for name, layer in network.named_modules()
        if layer in inside and type(layer) in _WIDENING and getattr(layer, "groups", 1) == 1
    ]


def add_adapters(network: nn.Module, layers: Collection[str], rank: int, frozen: Collection[str]) -> None:
    """Give `layers` adapters, and turn the tensors named in `frozen` into base weights that await their values."""
    peft = import_extra("peft", "lora")
    trained = {parameter: parameter.requires_grad for parameter in network.parameters()}
    holders = {name: network.get_submodule(name.rpartition(".")[0]) for name in sorted(frozen)}
    device = next(network.parameters()).device
    # With α = rank the adapters' scale is 1, which is what diffusers assumes of a file that names none.
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="|".join(map(re.escape, layers)))
    with device if device.type == "meta" else nullcontext():
        peft.inject_adapter_in_model(config, network, adapter_name=ADAPTER)
    for name in layers:
        layer: Any = network.get_submodule(name)
        layer.base_layer.__class__ = _WIDENING[type(layer.base_layer)]
        layer.cast_input_dtype_enabled = (
            False  # under autocast, that would widen the input only to round it again
        )
        layer.kwargs = {}  # they hold the layer's name, so that no two blocks would share their compiled code
    for parameter, was_trained in trained.items():  # peft has frozen them all
        parameter.requires_grad_(was_trained)
    for name, module in holders.items():
        if (
            key := name.rpartition(".")[2]
        ) not in module._non_persistent_buffers_set:  # one module, two names
            freeze(module, key)
    network.register_buffer(BASE_MARK, torch.zeros(32, dtype=torch.uint8, device=device))


def keep_narrow(network: nn.Module, stored: Mapping[str, Tensor]) -> None:
    """Give the blocks' weights the 16-bit type in which they are `stored`. Layers widen them as they compute."""
    for name in adaptable_layers(network):
        layer, weight = network.get_submodule(name), stored[f"{name}.weight"]
        if weight.element_size() == 2:
            layer.__class__ = _WIDENING[type(layer)]
            layer.weight = nn.Parameter(torch.empty_like(layer.get_parameter("weight"), dtype=weight.dtype))


def fresh_adapter(name: str, like: Tensor) -> Tensor:
    """Draw an adapter's initial value as peft does: A like a new layer, and B at zero so that nothing changes yet."""
    value = torch.zeros(like.shape, dtype=like.dtype)
    return nn.init.kaiming_uniform_(value, a=math.sqrt(5)) if name.endswith(DOWN) else value


def adapters_of(network: nn.Module) -> dict[str, Tensor]:
    """Return the tensors of the network's adapters."""
    return {name: tensor for name, tensor in tensors_of(network).items() if name.endswith((DOWN, UP))}


def base_name(slot: Slot) -> str:
    """Return the name that a base weight has in the network without adapters."""
    name = plain_name(slot.name)
    return name.replace(f".base_layer.{slot.key}", f".{slot.key}") if is_adapted(slot) else name


def is_adapted(slot: Slot) -> bool:
    """Whether a base weight is that of an adapted layer, and so may be stored in 16 bits."""
    return type(slot.module) in _WIDENING.values()


def attach_base(networks: Iterable[nn.Module], make: Callable[[str, Slot], Tensor]) -> None:
    """Give networks their base weights. `make(name, slot)` is called once for each name, and they share its result."""
    shared: dict[str, Tensor] = {}
    for network in networks:
        for slot in base_slots(network):
            if (name := base_name(slot)) not in shared:
                shared[name] = make(name, slot)
            slot.put(shared[name])


def _widened(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Give weights that are stored in 16 bits the input's type, unless autocast chooses the type."""
    if x.dtype == weight.dtype or (not x.is_meta and torch.is_autocast_enabled(x.device.type)):
        return weight, bias
    return weight.to(x.dtype), None if bias is None else bias.to(x.dtype)


class _WideningLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, *_widened(x, self.weight, self.bias))


class _WideningConv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, *_widened(x, self.weight, self.bias))


_WIDENING: dict[type, type] = {nn.Linear: _WideningLinear, nn.Conv2d: _WideningConv2d}
