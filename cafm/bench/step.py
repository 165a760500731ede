"""A cycle of 16 D steps and one G step, on cafm's default path and as the paper's authors run it."""

import logging
import re
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from statistics import median
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from cafm.bench.measure import extra_bytes, machine, seconds
from cafm.config.config import Config
from cafm.contracts.training import DISCRIMINATOR, GENERATOR, Batch
from cafm.errors import UsageError
from cafm.parallel.world import World, default_device
from cafm.randomness import seeded
from cafm.training.costs import can_compile
from cafm.training.experiment import assemble
from cafm.training.trainer import Trainer
from cafm.weights.tensors import tensors_of

RATIO = 16
STEP_OF = {DISCRIMINATOR: 0, GENERATOR: RATIO}
# Algorithm 1 with every token in D's last block. Any β₁ above 0 makes Adam keep both moments, as AdamW does.
BASELINE = ["JVP.mode=forward", "Optimizer.betas=(1e-12, 0.95)", "SiT.shortcut=False", "JiT.shortcut=False"]
logger = logging.getLogger(__name__)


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


class Contestant:
    """A trainer on one fixed batch of noise."""

    def __init__(
        self, config: Config, batch: int, weights_of: "Contestant | None" = None, math: bool = False
    ) -> None:
        experiment = assemble(config, strict=False)
        self.trainer = Trainer(experiment, World(default_device()), resuming=weights_of is not None)
        self.trainer.accumulation = 1  # the recipe's own batch and length still decide about compiling
        self.device, self.math = self.trainer.world.device, math
        with seeded(self.device, "bench"):
            x, noise = torch.randn(
                2, batch, *experiment.data.shape, device=self.device, dtype=self.trainer.dtype
            )
            condition = self.trainer.model.condition(experiment.data.conditioner.examples(batch))
            self.batch = Batch(x, noise, torch.rand_like(x.flatten(1)[:, 0]), condition)
            self._fill(weights_of)

    def step(self, player: str) -> None:
        with sdpa_kernel(SDPBackend.MATH) if self.math else nullcontext():
            self.trainer.step(STEP_OF[player], [self.batch])

    def peak_bytes(self) -> int:
        resident = sum(tensor.nbytes for tensor in self.trainer.state().values())
        return resident + max(
            extra_bytes(partial(self.step, name), self.device) for name in self.trainer.players
        )

    @torch.no_grad()
    def _fill(self, other: "Contestant | None") -> None:
        """Fresh gates are closed, and zeros are cheaper to multiply than trained weights."""
        for name, player in self.trainer.players.items():
            theirs = tensors_of(other.trainer.players[name].model) if other else {}
            for key, tensor in tensors_of(player.model).items():
                if other:
                    tensor.copy_(theirs[key])
                elif not tensor.any():
                    tensor.normal_(std=0.01)


def run(
    model: str, batch: int, precision: str | None, rounds: int, overrides: Sequence[str] = ()
) -> dict[str, Any]:
    file, sizes = recipe(model)
    device = default_device()
    common = [*sizes, "WARMUP=0", *overrides]
    ours = [f"PRECISION={precision}"] if precision else []
    default = Contestant(Config.load([file], [*common, *ours]), batch)
    contestants = {"default": default}
    for compiled in (
        [False, True] if can_compile(device.type) and default.trainer.layout.compiled else [False]
    ):
        config = Config.load([file], [*common, *BASELINE, f"Execution.compile={compiled}"])
        contestants["baseline, " + ("compiled" if compiled else "eager")] = Contestant(
            config, batch, default, math=True
        )

    times: dict[str, dict[str, list[float]]] = {
        name: {player: [] for player in STEP_OF} for name in contestants
    }
    for round_ in range(rounds + 1):
        logger.info(f"Round {round_} of {rounds}" if round_ else "Warming up, which includes any compiling")
        for player in STEP_OF:
            for name, contestant in contestants.items():
                times[name][player].append(seconds(partial(contestant.step, player), device))

    paths = {}
    for name, contestant in contestants.items():
        d_step, g_step = (median(times[name][player][1:]) for player in STEP_OF)
        paths[name] = {
            "images_per_second": (RATIO + 1) * batch / (RATIO * d_step + g_step),
            "d_step_seconds": d_step,
            "g_step_seconds": g_step,
            "warm_up_seconds": sum(values[0] for values in times[name].values()),
            "peak_memory_bytes": contestant.peak_bytes(),
            "precision": contestant.trainer.run.precision,
            "compiled": contestant.trainer.layout.compiled,
        }
    fastest: Any = max(
        (paths[name] for name in paths if name != "default"), key=lambda p: p["images_per_second"]
    )
    result: Any = paths["default"]
    return {
        "model": model,
        "batch": batch,
        **machine(device),
        "paths": paths,
        "speedup": result["images_per_second"] / fastest["images_per_second"],
        "memory_ratio": result["peak_memory_bytes"] / fastest["peak_memory_bytes"],
    }


def describe(result: dict[str, Any]) -> str:
    lines = [f"{result['model']}, batch {result['batch']}, {result['device']}, torch {result['torch']}"]
    lines.append(f"{'':20}{'images/s':>10}{'D step':>10}{'G step':>10}{'peak memory':>14}")
    for name, path in result["paths"].items():
        steps = f"{path['d_step_seconds']:9.3f}s{path['g_step_seconds']:9.3f}s"
        lines.append(
            f"{name:20}{path['images_per_second']:10.2f}{steps}{path['peak_memory_bytes'] / 2**30:10.2f} GiB"
        )
    return "\n".join(
        [*lines, f"speedup {result['speedup']:.2f}, memory {result['memory_ratio']:.2f} of the baseline's"]
    )
