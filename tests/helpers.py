"""Small networks and runs that many tests share."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from tensordict import TensorDict

import cafm
from cafm.config.config import Config
from cafm.core.generator import Generator
from cafm.parallel.world import World
from cafm.training.experiment import assemble
from cafm.training.trainer import Trainer

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
CPU = torch.device("cpu")

# The sizes of the parity networks.
TINY = {
    "SiT": {"shape": (4, 8, 8), "patch": 2, "width": 24, "depth": 2, "heads": 2, "unused_channels": True},
    "JiT": {
        **{"shape": (3, 16, 16), "patch": 4, "width": 32, "depth": 3, "heads": 2},
        **{"bottleneck": 12, "context_tokens": 3, "context_start": 1},
    },
    "MLP": {"shape": (3,), "width": 8},
}
# Overrides that put each of them on the 14 × 14 digits.
ON_DIGITS = {
    "MLP": ["MLP.width=8"],
    "SiT": ["Run.network=@SiT", "SiT.patch=7", "SiT.width=8", "SiT.depth=2", "SiT.heads=2"],
    "JiT": [
        *("Run.network=@JiT", "JiT.patch=7", "JiT.width=8", "JiT.depth=2", "JiT.heads=2"),
        *("JiT.bottleneck=4", "JiT.context_tokens=2", "JiT.context_start=1"),
    ],
}
SHORT = ["STEPS=12", "BATCH=8", "Execution.log_every=3", "Execution.preview_every=None"]
SHORT_CAFM = [*SHORT, "WARMUP=2", "Alternating.ratio=2"]


def parity(name, part):
    return load_file(FIXTURES / "parity" / f"{name.lower()}_{part}.safetensors")


def relative_error(actual, expected):
    return float((actual.detach() - expected).norm() / expected.norm())


def labels(values):
    return TensorDict(label=torch.as_tensor(values), batch_size=[len(values)])


@torch.no_grad()
def randomized(module, seed=0):
    """Fresh gates are closed, which would hide most mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        parameter.add_(0.2 * torch.randn(parameter.shape, generator=generator).to(parameter))
    return module


class TinyBuilder:
    """A `NetworkBuilder` that needs no gin file."""

    def __init__(self, name, **arguments):
        self.name, self.arguments = name, {"classes": 5, **TINY[name], **arguments}
        self.shape = self.arguments["shape"]

    def generator(self, **arguments):
        return Generator(cafm.make(self.name, **self.arguments | arguments), cafm.make("Linear"))

    def discriminator(self, **arguments):
        return cafm.make(self.name, **self.arguments | {"output": "scalar"} | arguments)


def experiment_for(file, *overrides):
    return assemble(Config.load([file] if isinstance(file, str | Path) else file, overrides))


def trainer_for(file, *overrides, device=CPU):
    return Trainer(experiment_for(file, *overrides), World(device))


def final_state(folder):
    """Every tensor of a single-process run's last checkpoint."""
    *_, last = sorted((folder / "checkpoints").glob("step-*"))
    return {name: t for file in last.glob("shard*.safetensors") for name, t in load_file(file).items()}


def assert_identical(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not first[name].equal(second[name])] == []
