"""A trainer for one of the paper's recipes, on a fixed batch of noise."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from cafm.checks.flow import perturbed
from cafm.cli.bench.measure import extra_bytes
from cafm.config.config import Config
from cafm.config.syntax import Key, Macro
from cafm.core.contracts.training import DISCRIMINATOR, Batch
from cafm.core.registry import make
from cafm.core.state_dicts import plain_name
from cafm.models.conditions import blank_examples
from cafm.parallel.world import World, default_device
from cafm.studies.plan import is_study
from cafm.training.experiment import assemble
from cafm.training.stateful import is_adaptive
from cafm.training.trainer import Trainer
from cafm.utils.errors import UsageError, require
from cafm.utils.precision import Precision
from cafm.utils.randomness import seeded

FILES = {"MLP": "gin/small/cafm.gin", "SiT": "gin/sit_xl2.gin", "JiT": "gin/jit_h16.gin"}

NETWORK, TIMES = Key("", "Run", "network"), Key("", "Run", "times")
OF_THE_MODEL = ("Run.network", "Run.interpolant", "Run.sampling", "DATA", "BATCH", "STEPS")

Pool = dict[tuple[str, str, str], Tensor]  # by player, kind and name


class Architecture(NamedTuple):
    """A model's name in parts: SiT-B/2 is the family SiT, the size B and the patch 2."""

    family: str
    size: str = ""
    patch: int = 0

    @property
    def side(self) -> int:
        """The side of its images. A JiT sees 16 × 16 patches, whatever their size."""
        return 16 * self.patch if self.family == "JiT" else 256


def architecture(model: str) -> Architecture:
    """Parse a name such as SiT-B/2 or jit_h16."""
    name = re.sub(r"[-_/ ]", "", model.upper())
    if name == "MLP":
        return Architecture("MLP")
    for family, pattern in {"SiT": r"SIT(S|B|L|XL)(2|4|8)", "JiT": r"JIT(B|L|H)(16|32)"}.items():
        if found := re.fullmatch(pattern, name):
            return Architecture(family, found[1], int(found[2]))
    raise UsageError(
        f"There is no model {model}. Use MLP, SiT-{{S,B,L,XL}}/{{2,4,8}} or JiT-{{B,L,H}}/{{16,32}}."
    )


def configuration(model: str, *overrides: str, objective: str = "cafm") -> Config:
    """Load the shipped recipe of a model's family at that model's size, without a warm-up."""
    family, size, patch = named = architecture(model)
    sizes = [f"{family}.size={size}", f"{family}.patch={patch}", f"Shards.size={named.side}"] if size else []
    return Config.load([FILES[family], f"gin/objectives/{objective}.gin"], [*sizes, "WARMUP=0", *overrides])


def with_recipe(paper: Config, file: str, overrides: Sequence[str]) -> Config:
    """Load the recipe in `file`, with the generator, the data and the length that `paper` has."""
    recipe = Config.load([file], [*overrides, "Run.evaluation=None", "Run.stopping=None"])
    require(not is_study(recipe), f"{file} is a study. Give the file of one of its runs.")
    parts = {"Data", "Shards", "Sampling", str(paper.get(NETWORK).name)}
    for key, binding in list(recipe.bindings.items()):
        if binding.value == Macro("INIT") or (key.name in parts and key.scope != DISCRIMINATOR):
            del recipe.bindings[key]
    recipe.update(
        binding
        for key, binding in paper.bindings.items()
        if (key.name in parts and not key.scope)
        or str(key) in OF_THE_MODEL
        or (key == TIMES and key not in recipe.bindings)
    )
    return recipe


class BenchTrainer:
    """Takes single steps of either player on one fixed batch.

    Trainers with the same `pool` share their weights and optimizer state, so that several fit on one device.
    The first fills the pool, and so must have every network that the others have.
    """

    def __init__(self, config: Config, batch: int, pool: Pool, math_attention: bool = False) -> None:
        experiment, first = assemble(config, strict=False), not pool
        self.trainer = trainer = Trainer(experiment, World(default_device()), resuming=not first)
        trainer.accumulation = 1  # the recipe's own batch and length still decide about compiling
        self.device, self.math_attention = trainer.world.device, math_attention
        if is_adaptive(trainer.run.schedule):  # on noise, it might never give G a turn
            trainer.run.schedule = make("Alternating", ratio=1)
        self.turns = {player: self._first_turn(player) for player in trainer.players}
        with seeded(self.device, "bench"):
            x, noise = torch.randn(2, batch, *experiment.data.shape, device=self.device).to(trainer.dtype)
            t = torch.rand(batch, device=self.device).to(trainer.dtype)
            self.batch = Batch(
                x, noise, t, trainer.model.condition(blank_examples(trainer.data.conditioner, batch))
            )
            if first:
                for player in trainer.players.values():
                    perturbed(player.model, std=0.01)
        self._share(pool)

    @property
    def matmul_precision(self) -> Precision:
        """The precision that its matrix products really have. A CPU has no TF32."""
        precision = self.trainer.run.precision
        return "float32" if precision == "tf32" and self.device.type == "cpu" else precision

    def step(self, player: str) -> None:
        """Update one player."""
        with sdpa_kernel(SDPBackend.MATH) if self.math_attention else nullcontext():
            self.trainer.step(self.turns[player], [self.batch])

    def gradient(self, player: str) -> Tensor:
        """Compute a player's gradient as one vector, without applying it."""
        owner: Any = self.trainer.players[player]
        owner.update = lambda *_: {}
        self.step(player)
        del owner.update
        gradient = torch.cat([p.grad.flatten() for _, p in sorted(owner.parameters.items())])
        owner.model.zero_grad()
        return gradient

    def peak_bytes(self) -> int:
        """Measure the memory of the state, plus the most that a step adds to it."""
        resident = sum(tensor.nbytes for tensor in self.trainer.state().values())
        return resident + max(extra_bytes(partial(self.step, name), self.device) for name in self.turns)

    def _first_turn(self, player: str) -> int:
        for step in range(self.trainer.run.steps):
            if self.trainer.run.schedule(step) == player:
                return step
        raise UsageError(f"The schedule never updates the {player}. Raise STEPS.")

    def _share(self, pool: Pool) -> None:
        for owner, player in self.trainer.players.items():
            groups: dict[str, Any] = {
                "weights": player.parameters,
                "buffers": {plain_name(name): buffer for name, buffer in player.model.named_buffers()},
                "ema": player.ema_parameters,
                "optimizer": {
                    name: t for name, t in player.optimization.tensors().items() if "group" not in name
                },
            }
            for kind, tensors in groups.items():
                for name, tensor in tensors.items():
                    tensor.data = pool.setdefault((owner, kind, name), tensor.data).to(tensor.dtype)
