"""The model of a LoRA run, whose file holds only what was trained and names its base by a checksum."""

import os
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cafm.core.state_dicts import require_match, tensors_of
from cafm.core.stored import FORMAT, StoredModel
from cafm.models.adapters import BASE_MARK, DOWN, UP, adaptable_layers, add_adapters, attach_base, is_adapted
from cafm.models.files import checksum_of, read_weights
from cafm.utils.base_weights import Slot
from cafm.utils.errors import UsageError, require

MOVED = "Give its new place as --base, or in Python as base=."


def describe_base(base: StoredModel | None, rank: int) -> dict[str, Any]:
    """Return a card's entry "lora". A base that is only planned has no checksum yet."""
    if base is None or not base.files:
        return {"rank": rank, "base": "", "checksum": bytes(32).hex()}
    location = os.path.abspath(base.path) if base.path.exists() else base.path.as_posix()  # noqa: PTH100 (links stay)
    return {"rank": rank, "base": location, "checksum": checksum_of(base)}


def base_mark(entry: dict[str, Any]) -> Tensor:
    """Return the value of the tensor `BASE_MARK`, for a card's entry "lora"."""
    return torch.tensor(list(bytes.fromhex(entry["checksum"])), dtype=torch.uint8)


def with_base_at(stored: StoredModel, location: object | None) -> StoredModel:
    """Point a LoRA model at the new place of its base. None leaves it as it is."""
    if location is None:
        return stored
    require(stored.lora, f"{stored.path} holds all of its weights, so it has no base. Leave --base out.")
    assert stored.card and stored.lora
    return replace(stored, card=stored.card | {"lora": stored.lora | {"base": str(location)}})


def read_base(stored: StoredModel, remedy: str = MOVED) -> StoredModel:
    """Read the base of a LoRA model, and refuse any other weights than those that it was trained on."""
    if stored.base:
        return stored.base
    assert stored.lora
    location = stored.lora["base"]
    try:
        base = read_weights(location)
    except UsageError as error:
        raise UsageError(
            f"{stored.path} holds adapters, and their base cannot be read. {remedy}\n({error.message})"
        ) from None
    require(
        checksum_of(base) == stored.lora["checksum"],
        f"{location} holds other weights than the base on which {stored.path} was trained. "
        f"Find the original. {remedy}",
    )
    return base


def merged(stored: StoredModel, remedy: str = MOVED) -> StoredModel:
    """Return a model that holds all of its weights, in at least float32: a LoRA model's are added to its base."""
    if not stored.lora:
        return stored
    assert stored.card
    base = read_base(stored, remedy)
    tensors = {name: _at_least_float32(tensor) for name, tensor in unmerged_tensors(stored, base).items()}
    for layer in adapted_layers(stored):
        weight, down, up = (tensors.pop(layer + end) for end in (".weight", DOWN, UP))
        if not down.is_meta:  # as it is where a study checks runs that it has yet to train
            weight = weight + (up.flatten(1) @ down.flatten(1)).view_as(weight)
        tensors[f"{layer}.weight"] = weight
    del tensors[BASE_MARK]
    card = {key: value for key, value in stored.card.items() if key != "lora"} | {"format": FORMAT}
    files = (*stored.files, *base.files)
    return replace(stored, tensors=tensors, card=card, files=files, extras=base.extras, base=None)


def unmerged_tensors(stored: StoredModel, base: StoredModel) -> dict[str, Tensor]:
    """Return the base's tensors with a LoRA model's, and require each adapter to fit its layer."""
    tensors = base.tensors | stored.tensors
    for layer in adapted_layers(stored):
        weight, down, up = (tensors.get(layer + end) for end in (".weight", DOWN, UP))
        fits = weight is not None and down is not None and up is not None
        require(
            fits and weight.shape == (len(up), *down.shape[1:]),  # type: ignore[union-attr, arg-type]
            f"The adapter of {layer} in {stored.path} does not fit its base.",
        )
    return tensors


def adapted_layers(stored: StoredModel) -> list[str]:
    """Name the layers that have adapters in a LoRA model."""
    return [name.removesuffix(DOWN) for name in stored.tensors if name.endswith(DOWN)]


def restore_adapters(network: nn.Module, stored: StoredModel, device: torch.device) -> None:
    """Make a new network that of a LoRA model, on its base. Its own tensors are left to be filled from `stored`."""
    assert stored.lora
    base, own = read_base(stored), tensors_of(network)
    frozen = {name: tensor for name, tensor in base.tensors.items() if name not in stored.tensors}
    expected = {name: tensor for name, tensor in own.items() if name not in stored.tensors}
    require_match(base.path, frozen, expected, f"the adapters in {stored.path}")
    layers = [layer for layer in adaptable_layers(network) if layer + DOWN in stored.tensors]
    require(layers, f"The adapters in {stored.path} fit no block of its network.")
    add_adapters(network, layers, stored.lora["rank"], frozen)

    def make(name: str, slot: Slot) -> Tensor:
        value = frozen[name]  # one that its file stores in 16 bits needs no more on the device
        is_narrow = is_adapted(slot) and value.element_size() == 2
        return value.to(device, value.dtype if is_narrow else slot.tensor.dtype, copy=True)

    attach_base([network], make)
    vars(network)["_lora"] = stored.lora


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor
