"""A model as a file describes it: its tensors, and a card that says how to build everything around them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cafm.core.contracts.options import ComponentOptions
from cafm.core.registry import rebuild, spec_of
from cafm.core.state_dicts import require_match, tensors_of
from cafm.utils.errors import UsageError, require

FORMAT = 1
LORA_FORMAT = (
    2  # adds the entry "lora". Only files that need it have it, so that older releases read the others.
)
PARTS = ("network", "interpolant", "codec", "conditioner", "sampling")

Card = dict[str, Any]  # "format", the "shape" of one sample, and each of PARTS as `Spec.to_json` gives it


@dataclass(frozen=True)
class StoredModel:
    """Weights as they were found on disk, mapped into memory."""

    path: Path
    tensors: dict[str, Tensor]  # the network's state dict
    card: Card | None  # None for a state dict that no family knows
    files: tuple[Path, ...] = ()  # that hold the tensors
    checksum: str | None = None  # of the tensors, where the file has one
    assumed: Collection[str] = ()  # the parts that the file does not state, so a run may choose others
    extras: dict[str, Tensor] = field(default_factory=dict)  # unused tensors that a run keeps for exports
    family: Any = None  # the one that read it; None for cafm's own files
    base: "StoredModel | None" = None  # that of a LoRA model which a study has yet to train

    @property
    def lora(self) -> dict[str, Any] | None:
        """The adapters' "rank", with the place ("base") and the "checksum" of their base. None for whole weights."""
        return self.card.get("lora") if self.card else None

    @property
    def network(self) -> str | None:
        """The name of its network."""
        return self.card["network"]["component"] if self.card else None

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments of its network."""
        return self.card["network"]["arguments"] if self.card else {}

    @property
    def noise_scale(self) -> float:
        """The standard deviation of the noise that it was trained with."""
        assert self.card
        return float(self.build("sampling").noise_scale_for(self.card["shape"]))

    def stated(self, part: str) -> dict[str, Any] | None:
        """Return the card's entry for one of PARTS, or None if its file does not state it."""
        return self.card[part] if self.card and part not in self.assumed else None

    def build(self, part: str, **changes: Any) -> Any:
        """Build one of PARTS from the card."""
        assert self.card
        return rebuild(self.card[part], **changes)

    def meta_network(self, **changes: Any) -> nn.Module:
        """Build its network without memory, and require that the tensors fit it."""
        with torch.device("meta"):
            network = self.build("network", **changes)
        require_match(self.path, self.tensors, tensors_of(network), f"a {self.network}")
        return network

    def require_generator(self) -> None:
        """Refuse a discriminator's file."""
        is_scalar = self.arguments.get("output") == "scalar"
        require(not is_scalar, f"{self.path} holds a discriminator, where a generator is needed.")

    def refuse_export(self, project: str, obstacles: dict[str, Any]) -> None:
        """Refuse a model that `project` would compute wrongly. `obstacles` maps reasons to whether they hold."""
        if reasons := [reason for reason, holds in obstacles.items() if holds]:
            raise UsageError(f"{project} cannot run {self.path}: {' and '.join(reasons)}. Use `cafm sample`.")


def make_card(shape: tuple[int, ...], **parts: Any) -> Card:
    """Describe a model for its file.

    shape: that of one sample in the flow's space.
    parts: each of PARTS, either as a component from `cafm.make` or as a description from `spec_for`.
    """
    return {"format": FORMAT, "shape": shape, **{name: _described(parts[name]) for name in PARTS}}


def _described(part: Any) -> dict[str, Any]:
    if isinstance(part, dict):
        return part
    spec = spec_of(part).to_json()
    spec["arguments"] |= {name: getattr(part, name) for name in ComponentOptions(part).inferred}
    return spec
