from pathlib import Path

import pytest
import torch

import cafm
from cafm.cli.bench.sample import compare, describe, random_model
from tests.helpers import CPU

PARITY = Path(__file__).parents[2] / "fixtures" / "parity"


@pytest.mark.parametrize(
    ("name", "network", "guidance", "passes"),
    [
        ("sit", {"heads": 2}, 1.0, [10, 20]),
        ("sit", {"heads": 2}, 1.5, [20, 40]),
        ("jit", {"context_start": 1}, 1.0, [19, 38]),
        ("jit", {"context_start": 1}, 2.2, [35, 38]),
    ],
)
def test_fewer_passes_give_the_published_schedules_samples(name, network, guidance, passes):
    model = cafm.load(PARITY / f"{name}_generator.safetensors", **network)
    model.codec = cafm.make("Pixels")
    result = compare(model, batch=2, steps=10, guidance=guidance, rounds=1)
    assert list(result["passes_per_image"].values()) == passes
    assert result["difference"] < 1e-5
    settings = {"steps": 10, "guidance": guidance, "batch": 2, "device": "CPU", "torch": ""}
    assert "{} ({})".format(*passes) in describe({**settings, "models": {name: result}})


def test_a_random_model_moves_its_noise():
    model = random_model("SiT-S/8", CPU)
    assert model.velocity(torch.ones(1, *model.shape), 0.5, 0).any()
    with pytest.raises(cafm.UsageError, match="no published sampler"):
        random_model("MLP", CPU)
