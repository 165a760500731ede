"""A VAE's latents are scaled as its own configuration says, unless the user says otherwise."""

import json
import shutil

import numpy as np
import pytest
import torch

import cafm
from cafm import UsageError
from cafm.core import registry
from cafm.utils.randomness import seeded
from tests.data.helpers import pack, shards
from tests.helpers import CPU, FIXTURES

IMAGES = torch.randint(256, (6, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
MEAN, DEVIATION = [0.5, -1.0, 0.0, 2.0], [1.0, 2.0, 4.0, 0.5]


@pytest.fixture
def configured(tiny_vae, tmp_path):
    def copy(name="vae", **changes):
        config = shutil.copytree(tiny_vae, tmp_path / name) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        return str(config.parent)

    return copy


def latents(codec):
    with seeded(CPU, 0):
        return codec.compress_and_encode(IMAGES)


def run_on(vae, folder, *overrides, data="pixels"):
    np.save(folder / "x.npy", IMAGES.numpy())
    assert (folder / data).exists() or pack(folder / "x.npy", folder / data) == 0
    short = [f"DATA={folder / data}", "STEPS=1", "BATCH=2", "MLP.width=4", "Execution.preview_every=None"]
    return cafm.train(
        "gin/small/fm.gin", [*short, "Data.codec=@VAE()", f"VAE.model={vae}", *overrides], folder / "run"
    )


@pytest.mark.parametrize(
    ("config", "given", "mean", "factor"),
    [
        ({"scaling_factor": 0.36, "shift_factor": 0.12}, {}, [0.12], [0.36]),
        ({"scaling_factor": 0.36, "shift_factor": 0.12}, {"scale": 2.0}, [0.12], [2.0]),
        ({"scaling_factor": 0.36, "shift_factor": 0.12}, {"scale": 0.18215, "shift": 0.0}, [0.0], [0.18215]),
        (
            {"scaling_factor": 0.5, "latents_mean": MEAN, "latents_std": DEVIATION},
            {},
            MEAN,
            [0.5, 0.25, 0.125, 1],
        ),
    ],
)
def test_latents_have_the_vaes_own_scale_unless_one_is_set(configured, config, given, mean, factor):
    model = configured(**config)
    plain, codec = cafm.make("VAE", model=model, scale=1, shift=0), cafm.make("VAE", model=model, **given)
    mean, factor = (torch.tensor(values)[:, None, None] for values in (mean, factor))
    torch.testing.assert_close(latents(codec), (latents(plain) - mean) * factor)
    torch.testing.assert_close(codec.decode(latents(codec)), plain.decode(latents(plain)))


def test_two_kinds_of_shift_are_refused(configured):
    with pytest.raises(UsageError, match="both shift_factor and latents_mean"):
        latents(cafm.make("VAE", model=configured(shift_factor=0.1, latents_mean=MEAN)))


def test_shards_and_models_store_the_scale_and_outlive_a_change_of_the_configuration(configured, tmp_path):
    vae = configured(scaling_factor=0.36)
    run = run_on(vae, tmp_path)
    assert pack(tmp_path / "x.npy", tmp_path / "latents", "--vae", vae) == 0
    assert shards(tmp_path / "latents").info.codec["arguments"]["scale"] == 0.36
    shutil.rmtree(vae)
    configured(scaling_factor=9.0)
    assert cafm.load(run).codec.scale == 0.36


def test_a_decoder_uses_its_own_scale_unless_the_model_was_given_one(configured, tmp_path):
    vae, decoder = configured(scaling_factor=0.36), configured("decoder", scaling_factor=0.5)
    sampling = cafm.make("Sampling", decoder=decoder)
    assert sampling.decoding(cafm.make("VAE", model=vae, scale=0.36)).scale == 0.5
    assert sampling.decoding(cafm.make("VAE", model=vae, scale=2.0)).scale == 2
    assert (
        sampling.decoding(cafm.make("VAE", model=str(tmp_path / "gone"), scale=0.36, shift=0)).scale == 0.36
    )
    public = cafm.load(FIXTURES / "parity" / "sit_generator.safetensors", heads=2)
    assert public.with_sampling(decoder=decoder).decoder.scale == 0.5


def test_a_decoder_that_was_replaced_is_loaded_again(configured):
    sampling = cafm.make("Sampling", decoder=configured(scaling_factor=0.36))
    assert sampling.decoding(cafm.make("VAE")).scale == 0.36
    shutil.rmtree(sampling.decoder)
    configured(scaling_factor=0.5)
    assert sampling.decoding(cafm.make("VAE")).scale == 0.5


def test_a_run_keeps_the_scale_that_it_began_with(configured, tmp_path):
    """cafm 0.1.0 wrote Stable Diffusion's scale into the configuration of a run on any VAE."""
    vae = configured(scaling_factor=0.36)
    run_on(vae, tmp_path, "VAE.scale=0.18215")
    assert cafm.load(run_on(vae, tmp_path, "STEPS=2")).codec.scale == 0.18215
    with pytest.raises(UsageError, match=r"VAE\.scale was 0\.18215 and is now 0\.36"):
        run_on(vae, tmp_path, "STEPS=3", "VAE.scale=0.36")


@pytest.mark.parametrize(("options", "scale"), [([], 0.36), (["--vae-scale=0.18215"], 0.18215)])
def test_a_run_takes_and_records_the_scale_of_its_shards(configured, tmp_path, options, scale):
    vae = configured(scaling_factor=0.36)
    np.save(tmp_path / "x.npy", IMAGES.numpy())
    assert pack(tmp_path / "x.npy", tmp_path / "latents", "--vae", vae, *options) == 0
    run = run_on(vae, tmp_path, data="latents")
    assert (
        cafm.load(run).codec.scale == scale and f"VAE.scale = {scale}\n" in (run / "config.gin").read_text()
    )


def test_a_subclass_decodes_as_itself_with_another_decoder(configured, monkeypatch):
    monkeypatch.setattr(registry, "_COMPONENTS", registry.components())
    own = cafm.register("codec")(type("OwnVAE", (registry.find("VAE").cls,), {"__module__": __name__}))
    assert type(cafm.make("Sampling", decoder=configured()).decoding(cafm.make("OwnVAE"))) is own
