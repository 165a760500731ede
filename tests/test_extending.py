"""Components in a user's own folder."""

import shutil

import pytest
import torch

import cafm
from cafm.core.state_dicts import tensors_of
from tests.helpers import ROOT, SHORT, SHORT_CAFM, final_state, trainer_for

MODULE = """
import cafm
import torch
from torch import nn

@cafm.register("contrastive")
class OwnCritic:
    def discriminator(self, real, fake):
        return (fake - real).mean()

    def generator(self, real, fake):
        return -fake.mean()

@cafm.register("network")
class OwnField(nn.Module):
    def __init__(self, widths=(2, 8), activation=nn.SiLU):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(*widths), nn.LayerNorm(8), activation())
        self.readout = nn.Linear(8, 1)
        self.register_buffer("phase", torch.tensor([1j]), persistent=False)

    def initialize(self):
        raise AssertionError("not cafm's method of that name")

    def forward(self, x, t, condition):
        return self.readout(self.layers(torch.cat([x, t[:, None]], dim=1))) * self.phase.imag

@cafm.register("network")
class OwnPotential(OwnField):
    def forward(self, x, t, condition):
        return super().forward(x, t, condition)[:, 0]
"""
GIN = """
import own_components
include 'gin/toy/cafm.gin'
CAFM.contrastive = @OwnCritic()
Run.network = @OwnField
OwnField.widths = (2, 8)
Run.discriminator = @OwnPotential
"""


def test_a_module_beside_a_gin_file_supplies_plain_networks_and_a_loss(tmp_path):
    (tmp_path / "own_components.py").write_text(MODULE)
    (tmp_path / "own.gin").write_text(GIN)
    folder = cafm.train(tmp_path / "own.gin", [*SHORT_CAFM, "Execution.preview_every=12"], tmp_path / "run")
    assert final_state(folder)["generator/updates"][0] == 3
    assert cafm.load(folder).sample([None] * 3).isfinite().all()
    assert (folder / "own_components.py").read_text() == MODULE
    again = cafm.train(tmp_path / "own.gin", [*SHORT_CAFM, f"INIT={folder}"], tmp_path / "again")
    assert final_state(again)["generator/updates"][0] == 3


def test_the_unet_example_post_trains_weights_saved_by_diffusers(tmp_path):
    shutil.copy(ROOT / "examples" / "unet.py", tmp_path)
    (tmp_path / "own.gin").write_text("import unet\ninclude 'gin/small/cafm.gin'\nRun.network = @UNet")
    cafm.train(
        ROOT / "examples" / "unet.gin",
        [*SHORT[1:], "STEPS=4", "WARMUP=1", "Alternating.ratio=1", "REFERENCE=None"],
        tmp_path / "study",
    )
    network = cafm.load(tmp_path / "study" / "cafm").generator.network
    network.unet.save_pretrained(tmp_path / "unet")

    trainer = trainer_for(
        tmp_path / "own.gin", f"UNet.pretrained={tmp_path / 'unet'}", "UNet.prediction=noise"
    )
    generator, discriminator = (player.model for player in trainer.players.values())
    assert generator.prediction == "noise"
    torch.testing.assert_close(tensors_of(generator.network), tensors_of(network))
    assert discriminator.network.unet.conv_in.weight.equal(network.unet.conv_in.weight)
    cafm.check(discriminator.network)


def test_a_module_never_stands_in_for_another_of_its_name(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "namesake.py").write_text(f"NAME = {name!r}")
        (tmp_path / name / "own.gin").write_text("import namesake\ninclude 'gin/toy/fm.gin'")
    trainer_for(tmp_path / "first" / "own.gin")
    with pytest.raises(cafm.UsageError, match="already imported another namesake"):
        trainer_for(tmp_path / "second" / "own.gin")
