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


def restore(trainer: Trainer, checkpoint: Path, group: Any = None) -> None:
    """Load all that `checkpoint` holds, whichever layout saved it. `group` holds the ranks that read together.

    In a branch, an optimizer that has been replaced, or that needs other state, starts afresh.
    """
    is_version_1 = read_manifest(checkpoint)["format"] == 1
    shapes = stored_shapes(checkpoint)
    rest = _version_1_state(trainer, shapes) if is_version_1 else _read_state(checkpoint, trainer.world)
    trainer.components.load_state_dict(rest["components"], rest["ranks"] == trainer.world.size)
    fresh = {}
    for name, player in trainer.players.items():
        if player.optimization.can_continue(rest["optimizers"][name]):
            player.optimization.prepare(rest["optimizers"][name])
        else:
            fresh[name] = player.optimization
    unsaved = {f"{name}/{key}" for name, optimization in fresh.items() for key in optimization.tensors()}
    state = {name: tensor for name, tensor in trainer.state().items() if name not in unsaved}
    if is_version_1:
        _use_version_1_names(state, shapes, trainer)
    trainer.extras = read_tensors(checkpoint, EXTRAS, state, group)
    if trainer.lora:
        trainer.lora.require_own_base(checkpoint)
    if is_version_1:
        for name, player in trainer.players.items():
            player.counts.copy_(state[f"{name}/updates"][:1])
    for name, optimization in fresh.items():
        optimization.reset()  # only now, since it may copy the weights
        if trainer.updates()[name]:
            logger.info(
                f"The {name}'s optimizer starts afresh, since its saved state does not suit its settings."
            )


def _read_state(checkpoint: Path, world: World) -> dict[str, Any]:
    """Read this rank's nested state. That is the first rank's if they were equal, or if the ranks are others."""
    first, own = nested.read(state_file(checkpoint, 0), world.device), state_file(checkpoint, world.rank)
    if not world.first and first["ranks"] == world.size and own.exists():
        return nested.read(own, world.device)
    return first


def _version_1_state(trainer: Trainer, shapes: dict[str, Any]) -> dict[str, Any]:
    """Describe the state of version 1, which had only AdamW, and no components with state."""
    optimizers = {}
    for player in trainer.players:
        moments = (f"{player}/first_moment/", f"{player}/second_moment/")
        own = {
            name.removeprefix(f"{player}/"): size for name, size in shapes.items() if name.startswith(moments)
        }
        own["steps/group0"] = shapes[f"{player}/updates"]
        tensors = {
            name: [list(size), None, None] for name, size in own.items()
        }  # AdamW allocates them itself
        nothing: dict[str, Any] = {key: {} for key in ("values", "shared", "own")}
        optimizers[player] = {"method": "AdamW", "settings": None, "tensors": tensors, **nothing}
    return {"ranks": trainer.world.size, "components": {}, "optimizers": optimizers}


def _use_version_1_names(state: dict[str, Tensor], shapes: dict[str, Any], trainer: Trainer) -> None:
    """In version 1, AdamW's steps were also the count of updates."""
    for name, player in trainer.players.items():
        unused = player.skipped.new_zeros(shapes[f"{name}/updates"])
        state[f"{name}/updates"] = state.pop(f"{name}/steps/group0", unused)
