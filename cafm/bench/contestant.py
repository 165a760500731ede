"""A trainer for one of the paper's recipes, on a fixed batch of noise."""

import re
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from cafm.bench.measure import extra_bytes
from cafm.config.config import Config
from cafm.contracts.training import DISCRIMINATOR, GENERATOR, Batch
from cafm.errors import UsageError
from cafm.parallel.world import World, default_device
from cafm.randomness import seeded
from cafm.training.experiment import assemble
from cafm.training.trainer import Trainer

RATIO = 16
STEP_OF = {DISCRIMINATOR: 0, GENERATOR: RATIO}


def recipe(model: str) -> tuple[str, list[str]]:
    """The gin file and overrides for a name such as SiT-B/2 or jit_h16."""
    name = re.sub(r"[-_/ ]", "", model.upper())
    if name == "MLP":
        return "gin/small/cafm.gin", []
    if found := re.fullmatch(r"SIT(S|B|L|XL)(2|4|8)", name):
        return "gin/sit_xl2.gin", [f"SiT.size={found[1]}", f"SiT.patch={found[2]}"]
    if found := re.fullmatch(r"JIT(B|L|H)(16|32)", name):
        return "gin/jit_h16.gin", [
            f"JiT.size={found[1]}",
            f"JiT.patch={found[2]}",
            f"Shards.size={16 * int(found[2])}",
        ]
    raise UsageError(
        f"There is no model {model}. Use MLP, SiT-{{S,B,L,XL}}/{{2,4,8}} or JiT-{{B,L,H}}/{{16,32}}."
    )


def configuration(model: str, *overrides: str, objective: str = "cafm") -> Config:
    file, sizes = recipe(model)
    return Config.load([file, f"gin/objectives/{objective}.gin"], [*sizes, "WARMUP=0", *overrides])


class Contestant:
    """Those given one `pool` share their weights and optimizer state, so that several fit on one device."""

    def __init__(
        self, config: Config, batch: int, pool: dict[Any, Tensor], math_attention: bool = False
    ) -> None:
        experiment = assemble(config, strict=False)
        self.trainer = trainer = Trainer(experiment, World(default_device()))
        trainer.accumulation = 1  # the recipe's own batch and length still decide about compiling
        self.device, self.math_attention = trainer.world.device, math_attention
        with seeded(self.device, "bench"):
            x, noise = torch.randn(2, batch, *experiment.data.shape, device=self.device).to(trainer.dtype)
            t = torch.rand(batch, device=self.device).to(trainer.dtype)
            self.batch = Batch(x, noise, t, trainer.model.condition(trainer.data.conditioner.examples(batch)))
            self._share(pool)

    def step(self, player: str) -> None:
        with sdpa_kernel(SDPBackend.MATH) if self.math_attention else nullcontext():
            self.trainer.step(STEP_OF[player], [self.batch])

    def gradient(self, player: str) -> Tensor:
        """Of one step, which is not applied."""
        owner: Any = self.trainer.players[player]
        owner.update = lambda *_: {}
        self.step(player)
        del owner.update
        gradient = torch.cat([p.grad.flatten() for _, p in sorted(owner.parameters.items())])
        owner.model.zero_grad()
        return gradient

    def peak_bytes(self) -> int:
        resident = sum(tensor.nbytes for tensor in self.trainer.state().values())
        return resident + max(
            extra_bytes(partial(self.step, name), self.device) for name in self.trainer.players
        )

    @torch.no_grad()
    def _share(self, pool: dict[Any, Tensor]) -> None:
        for owner, player in self.trainer.players.items():
            groups: dict[str, Any] = {
                "weights": player.parameters,
                "average": player.averages,
                **player.moments,
            }
            for kind, tensors in groups.items():
                for name, tensor in tensors.items():
                    if (key := (owner, kind, name)) in pool:
                        tensor.data = pool[key].to(tensor.dtype)
                    elif kind == "weights" and not tensor.any():  # fresh gates are closed
                        tensor.normal_(std=0.01)
                    pool.setdefault(key, tensor.data)
