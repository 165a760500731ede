"""A run that trains adapters. G, its EMA and D share one frozen base."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from cafm.config.config import Config
from cafm.config.syntax import Key
from cafm.core.contracts.options import NetworkOptions
from cafm.core.contracts.training import GENERATOR
from cafm.core.state_dicts import fresh_value, readout_of, tensors_of
from cafm.core.stored import StoredModel
from cafm.models.adapters import (
    BASE_MARK,
    adaptable_layers,
    adapters_of,
    add_adapters,
    attach_base,
    base_name,
    fresh_adapter,
    is_adapted,
)
from cafm.models.files import read_weights
from cafm.models.lora import base_mark, describe_base, merged, read_base, unmerged_tensors, with_base_at
from cafm.training.settings import Run
from cafm.utils.base_weights import Slot, base_slots
from cafm.utils.errors import UsageError, require
from cafm.utils.precision import CPU, Precision, storage_type
from cafm.utils.randomness import seeded

BASE_SETTING = Key("", "Run", "lora_base")
MOVED = f"Give its new place as --set {BASE_SETTING}=PATH."


@dataclass
class Lora:
    """The networks of a run that have adapters, and their base."""

    base: StoredModel | None  # None while INIT is still to be set, as in a check or a benchmark
    entry: dict[str, Any]  # for the model's card
    networks: list[nn.Module]  # G's first
    precision: Precision
    frozen: set[str] = field(default_factory=set)  # the names of G's base weights

    def attach(self, device: torch.device, ema: Iterable[nn.Module] = (), values: bool = True) -> None:
        """Put one copy of the base on `device`, for all networks. Without `values` it only takes up memory."""

        def make(name: str, slot: Slot) -> Tensor:
            dtype, shape = self._dtype(slot), slot.tensor.shape
            if not values:
                return torch.zeros(shape, dtype=dtype, device=device)
            value = self.base.tensors[name] if self.base else fresh_value(self.networks[0], name, slot.tensor)
            require(value is not None, "LORA needs weights to adapt. Set INIT.")
            return value.to(device, dtype, copy=True)  # type: ignore[union-attr]

        attach_base([*self.networks, *ema], make)

    @property
    def base_bytes(self) -> int:
        """The memory that the base takes on each device."""
        slots = {base_name(slot): slot for network in self.networks for slot in base_slots(network)}
        return sum(slot.tensor.numel() * self._dtype(slot).itemsize for slot in slots.values())

    def starting_point(self, start: StoredModel, seed: int) -> StoredModel:
        """Complete INIT to all of G's tensors: the base's, and the adapters, which are fresh unless INIT has them."""
        assert self.base
        if start.lora:
            return replace(start, tensors=unmerged_tensors(start, self.base))
        return replace(start, tensors=start.tensors | self.fresh_tensors(seed))

    def fresh_tensors(self, seed: int) -> dict[str, Tensor]:
        """Draw G's adapters, which change nothing yet, and add the mark of their base."""
        with seeded(CPU, seed, "adapters"):
            fresh = {name: fresh_adapter(name, like) for name, like in adapters_of(self.networks[0]).items()}
        return fresh | {BASE_MARK: base_mark(self.entry)}

    def require_own_base(self, origin: object, marks: Iterable[Tensor] = ()) -> None:
        """Refuse adapters from `origin` that were trained on another base. By default the networks hold its `marks`."""
        marks = marks or [network.get_buffer(BASE_MARK) for network in self.networks]
        require(
            all(mark.cpu().equal(base_mark(self.entry)) for mark in marks),
            f"The adapters in {origin} were trained on other weights than those in {self.entry['base']}. "
            f"Find the original base. {MOVED}",
        )

    def _dtype(self, slot: Slot) -> torch.dtype:
        if not slot.tensor.is_floating_point():
            return slot.tensor.dtype
        return (
            torch.bfloat16 if self.precision == "bf16" and is_adapted(slot) else storage_type(self.precision)
        )


def whole_start(start: StoredModel, run: Run) -> StoredModel:
    """Return INIT with all of its weights, for a run without adapters or for a frozen model."""
    return merged(with_base_at(start, run.lora_base), MOVED) if start.lora else start


def starting_extras(start: StoredModel | None, run: Run) -> dict[str, Tensor]:
    """Return the tensors that a run keeps for its exports. With adapters, they stay in the base's file."""
    if start is None or run.lora:
        return {}
    return (read_base(with_base_at(start, run.lora_base), MOVED) if start.lora else start).extras


def adapt(
    config: Config,
    resumed: Config | None,
    run: Run,
    start: StoredModel | None,
    networks: list[tuple[str, nn.Module]],
) -> Lora:
    """Give adapters to G, and to each D that is a copy of G. Call it while the configuration is applied."""
    assert run.lora
    base = _find_base(config, resumed, run, start)
    generator = next(network for player, network in networks if player == GENERATOR)
    available = base.tensors if base else tensors_of(generator)
    lora = Lora(base, describe_base(base, run.lora), [], run.precision)
    for network in sorted((network for _, network in networks), key=lambda n: n is not generator):
        frozen = _frozen_names(network, available, is_generator=network is generator)
        layers = [
            layer
            for layer in adaptable_layers(network)
            if all(f"{layer}.{key}" in frozen for key in network.get_submodule(layer).state_dict())
        ]
        if layers and type(network) is type(generator):
            add_adapters(network, layers, run.lora, frozen)
            lora.networks.append(network)
            lora.frozen = lora.frozen or frozen
        elif network is generator:
            raise UsageError(
                f"LORA adapts the linear and convolutional layers in a network's blocks, and {type(network).__name__} "
                "has none that INIT gives weights. List its blocks in a method `repeated()`, or set LORA=None."
            )
    vars(generator)["_lora"] = lora.entry
    return lora


def _frozen_names(network: nn.Module, base: dict[str, Tensor], is_generator: bool) -> set[str]:
    """Name the tensors that are the base's. The others, such as D's head, are trained in full."""
    is_ours = type(network).__module__.startswith(
        "cafm."
    )  # another network's buffers may change as it trains
    parameters = dict(network.named_parameters(remove_duplicate=False))
    table, head = NetworkOptions(network).label_table, () if is_generator else readout_of(network)
    return {
        name
        for name, tensor in tensors_of(network).items()
        if name in base and base[name].shape == tensor.shape and (is_ours or name in parameters)
        if name != table and not name.startswith(head)  # the table follows the run's classes
    }


def _find_base(
    config: Config, resumed: Config | None, run: Run, start: StoredModel | None
) -> StoredModel | None:
    """Read the base: INIT itself, or that of INIT's adapters. A run that continues still needs it."""
    if run.init is None:
        require("INIT" in (str(b.key) for b in config.missing), "LORA needs weights to adapt. Set INIT.")
        return None
    if start is None:
        return _read_again(
            run.lora_base or (resumed.get(BASE_SETTING) if resumed else None), run.init, config
        )
    if not start.lora:
        require(not run.lora_base, f"{start.path} is itself the base of this run. Leave {BASE_SETTING} out.")
        return start
    require(
        start.lora["rank"] == run.lora,
        f"{start.path} holds adapters of rank {start.lora['rank']}. Set LORA to that to train them further, or "
        "to None to train all weights.",
    )
    start = with_base_at(start, run.lora_base)
    if start.lora and start.lora["base"]:
        config.add(BASE_SETTING, start.lora["base"], str(start.path))  # so that INIT may be deleted
    return read_base(start, MOVED)


def _read_again(location: str | None, init: str, config: Config) -> StoredModel:
    """Read the base of a run that continues. Its checkpoint will tell whether that is the right one."""
    if location:
        config.add(BASE_SETTING, location, "this run's folder")
    try:
        stored = read_weights(location or init)
    except UsageError as error:
        raise UsageError(
            f"This run trains adapters, and their base cannot be read. {MOVED}\n({error.message})"
        ) from None
    return read_base(stored, MOVED) if stored.lora else stored
