"""Fills a trainer from a checkpoint: its own run's, or that of the run that it branches from."""

import logging
from pathlib import Path
from typing import Any

from torch import Tensor

from cafm.models.files import EXTRAS
from cafm.parallel.world import World
from cafm.training.checkpoint_files import read_manifest, read_tensors, state_file, stored_shapes
from cafm.training.trainer import Trainer
from cafm.utils import nested

logger = logging.getLogger(__name__)


def restore(trainer: Trainer, checkpoint: Path, group: Any = None, branching: bool = False) -> None:
    """Load all that `checkpoint` holds, whichever layout saved it. `group` holds the ranks that read together.

    When `branching`, an optimizer that has been replaced or has gained state starts afresh.
    """
    is_version_1 = read_manifest(checkpoint)["format"] == 1
    rest = _version_1_state(trainer) if is_version_1 else _read_state(checkpoint, trainer.world)
    shapes = stored_shapes(checkpoint)
    fresh: set[str] = set()
    for name, player in trainer.players.items():
        saved, optimization = rest["optimizers"][name], player.optimization
        if saved["method"] == optimization.name:
            optimization.prepare(saved)
        own = {f"{name}/{key}" for key in optimization.tensors()}
        if saved["method"] != optimization.name:
            logger.info(f"The {name}'s optimizer starts afresh, since it was {saved['method']}.")
            fresh |= own
        elif branching:  # such as a first moment, where β₁ was 0
            fresh |= {key for key in own - shapes.keys() if not (is_version_1 and "/steps/" in key)}
    state = {name: tensor for name, tensor in trainer.state().items() if name not in fresh}
    if is_version_1:
        _use_version_1_names(state, shapes, trainer)
    trainer.extras = read_tensors(checkpoint, EXTRAS, state, group)
    if trainer.lora:
        trainer.lora.require_own_base(checkpoint)
    if is_version_1:
        for name, player in trainer.players.items():
            player.counts.copy_(state[f"{name}/updates"][:1])
    trainer.components.load_state_dict(rest["components"], rest["ranks"] == trainer.world.size)


def _read_state(checkpoint: Path, world: World) -> dict[str, Any]:
    """Read this rank's nested state. That is the first rank's if they were equal, or if the ranks are others."""
    first, own = nested.read(state_file(checkpoint, 0), world.device), state_file(checkpoint, world.rank)
    if not world.first and first["ranks"] == world.size and own.exists():
        return nested.read(own, world.device)
    return first


def _version_1_state(trainer: Trainer) -> dict[str, Any]:
    """Version 1 had one optimizer, and no components with state."""
    adam = {"method": "AdamW", "started": True, "values": {}}
    return {"ranks": trainer.world.size, "components": {}, "optimizers": dict.fromkeys(trainer.players, adam)}


def _use_version_1_names(state: dict[str, Tensor], shapes: dict[str, Any], trainer: Trainer) -> None:
    """In version 1, AdamW's steps were also the count of updates."""
    for name, player in trainer.players.items():
        unused = player.skipped.new_zeros(shapes[f"{name}/updates"])
        state[f"{name}/updates"] = state.pop(f"{name}/steps/group0", unused)
