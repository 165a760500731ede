"""REPA's checkpoints, and the same family from a user's own file."""

import argparse
import os
import re
import signal

import numpy as np
import pytest
import torch

import cafm
from cafm.cli import main
from cafm.core import registry
from cafm.utils.errors import Interrupted
from tests.helpers import ROOT, TINY, labels, randomized, relative_error
from tests.training.test_run import at_step

SIZES = TINY["SiT"] | {"classes": 10, "depth": 3, "unused_channels": False}


def weights():
    torch.manual_seed(0)
    projector = torch.nn.Sequential(torch.nn.Linear(24, 5), torch.nn.SiLU(), torch.nn.Linear(5, 7))
    tensors = randomized(cafm.make("SiT", **SIZES)).state_dict()
    return tensors | {f"projectors.0.{name}": tensor for name, tensor in projector.state_dict().items()}


def velocity_in_repa(tensors, x, t, label):
    """REPA runs SiT's layers on t itself, and returns their output as it is."""
    network = cafm.make("SiT", **SIZES)
    network.load_state_dict({name: tensor for name, tensor in tensors.items() if "projectors" not in name})
    return -network(x, 1 - t, labels(label)).detach()


def inputs():
    generator = torch.Generator().manual_seed(1)
    return torch.randn(3, 4, 8, 8, generator=generator), torch.tensor([0.0, 0.3, 1.0]), [1, 5, 9]


def save(path, tensors, **args):
    torch.save({"ema": tensors, "args": argparse.Namespace(**args)} if args else tensors, path)
    return path


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    ("path_type", "interpolant"), [(None, "Linear"), ("linear", "Linear"), ("cosine", "GVP")]
)
def test_a_checkpoint_gives_repas_velocities(tmp_path, legacy, path_type, interpolant):
    tensors = stored = weights()
    if legacy:
        later = re.compile(r"^blocks\.([12])")
        stored = {
            later.sub(lambda n: f"decoder_blocks.{int(n[1]) - 1}", name): t for name, t in tensors.items()
        }
        assert sum(name.startswith("decoder_blocks.") for name in stored) == 20
    args = {"path_type": path_type, "prediction": "v", "model": "SiT-XL/2"} if path_type else {}
    model = cafm.load(save(tmp_path / "last.pt", stored, **args), heads=2)
    assert type(model.generator.interpolant).__name__ == interpolant and model.sampling.channels == 4
    assert relative_error(model.velocity(*inputs()), velocity_in_repa(tensors, *inputs())) < 1e-5


def test_a_model_without_a_null_class_is_refused(tmp_path):
    with pytest.raises(cafm.UsageError, match="no class"):
        cafm.load(save(tmp_path / "last.pt", weights(), path_type="linear", cfg_prob=0.0), heads=2)


def test_a_dit_with_projectors_is_refused(tmp_path):
    with pytest.raises(cafm.UsageError, match="a model of DiT"):
        cafm.load(save(tmp_path / "last.pt", weights(), path_type="linear", model="DiT-XL/2"), heads=2)


def test_the_family_is_short():
    assert len((ROOT / "components/families/repa.py").read_text(encoding="utf-8").splitlines()) < 60


@pytest.mark.parametrize("own", [False, True], ids=["shipped", "in a user's file"])
def test_it_post_trains_and_exports_with_its_projectors(tmp_path, monkeypatch, tiny_vae, own):
    monkeypatch.chdir(tmp_path)
    imports, format = [], "repa"
    (tmp_path / "own.gin").write_text("include 'gin/sit_xl2.gin'")
    if own:
        monkeypatch.setattr(registry, "_COMPONENTS", registry.components())
        del registry._COMPONENTS["REPA"]
        source = (ROOT / "components/families/repa.py").read_text(encoding="utf-8")
        (tmp_path / "own_family.py").write_text(
            source.replace("class REPA", "class Own").replace('"repa"', '"own"')
        )
        (tmp_path / "own.gin").write_text("import own_family\ninclude 'gin/sit_xl2.gin'")
        imports, format = ["--import=own_family"], "own"
    tensors = weights()
    start = save(tmp_path / "last.pt", tensors, path_type="cosine")
    pixels = torch.randint(256, (10, 16, 16, 3), dtype=torch.uint8).numpy()
    np.savez("images.npz", images=pixels, labels=np.arange(10))
    assert main(["pack", "images.npz", "data", "--workers=1"]) == 0
    settings = [
        f"INIT={start}",
        "DATA=data",
        "Shards.size=16",
        f"VAE.model={tiny_vae}",
        "SiT.heads=2",
        "BATCH=2",
    ]
    settings += ["STEPS=18", "WARMUP=1", "Run.interpolant=@GVP()", "Execution.preview_every=None"]
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        at_step(patch, 3, lambda batch: os.kill(os.getpid(), signal.SIGTERM))
        cafm.train("own.gin", settings, "run")
    start.unlink()
    run = cafm.train("own.gin", settings, "run")

    assert main(["export", "run", f"--format={format}", *imports]) == 0
    exported = torch.load(run / "export" / "repa.pt")["ema"]
    assert exported.keys() == tensors.keys()
    assert all(exported[name].equal(tensors[name]) for name in tensors if "projectors" in name)
    assert not exported["blocks.0.attn.qkv.weight"].equal(tensors["blocks.0.attn.qkv.weight"])
    trained = cafm.load(run).velocity(*inputs())
    assert relative_error(velocity_in_repa(exported, *inputs()), trained) < 1e-5
    again = cafm.load(run / "export" / "repa.pt", heads=2)
    assert type(again.generator.interpolant).__name__ == "GVP"
    assert relative_error(again.velocity(*inputs()), trained) < 1e-5
