import shutil

import numpy as np
import pytest
import torch

import cafm
from cafm import UsageError
from cafm.cli import main
from cafm.data.signatures import check_codec
from cafm.utils.randomness import seeded
from tests.data.helpers import everything, pack, shards

CPU = torch.device("cpu")
IMAGES = torch.randint(256, (6, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_latents_follow_diffusers(tiny_vae):
    from diffusers import AutoencoderKL

    network = AutoencoderKL.from_pretrained(tiny_vae, low_cpu_mem_usage=False).requires_grad_(False)
    codec = cafm.make("VAE", model=str(tiny_vae.parent), subfolder="vae", scale=0.4, shift=0.1, flip=False)
    with seeded(CPU, 0):
        sample = network.encode(IMAGES / 127.5 - 1).latent_dist.sample()
    with seeded(CPU, 0):
        latents = codec.encode(codec.compress(IMAGES))
    assert latents.shape[1:] == codec.shape((3, 8, 8)) == (4, 4, 4)
    torch.testing.assert_close(latents, (sample - 0.1) * 0.4)
    torch.testing.assert_close(codec.decode(latents), network.decode(sample).sample)


def test_stored_latents_equal_those_made_on_the_fly(tiny_vae, tmp_path):
    np.save(tmp_path / "x.npy", IMAGES.numpy())
    assert pack(tmp_path / "x.npy", tmp_path / "pixels") == 0
    assert pack(tmp_path / "x.npy", tmp_path / "latents", "--vae", tiny_vae) == 0
    codec, pixels = cafm.make("VAE", model=str(tiny_vae)), everything(tmp_path / "pixels")["x"]
    stored = everything(tmp_path / "latents")["x"]
    torch.testing.assert_close(stored[:, 1], codec.compress(pixels.flip(-1))[:, 0])
    with seeded(CPU, 1):
        expected = codec.compress_and_encode(pixels)
    with seeded(CPU, 1):
        torch.testing.assert_close(codec.encode(stored), expected)


def test_another_codec_scale_or_size_is_refused(tiny_vae, tmp_path):
    np.save(tmp_path / "x.npy", IMAGES.numpy())
    assert pack(tmp_path / "x.npy", tmp_path / "out", "--vae", tiny_vae, "--size=7") == 2
    assert pack(tmp_path / "x.npy", tmp_path / "out", "--vae", tiny_vae) == 0
    info = shards(tmp_path / "out").info
    assert info.shape == (3, 8, 8)
    moved = shutil.copytree(tiny_vae, tmp_path / "moved")
    check_codec(info, cafm.make("VAE", model=str(moved), flip=False))
    with (moved / "diffusion_pytorch_model.safetensors").open("ab") as weights:
        weights.write(b" ")
    others = [{}, {"model": str(moved)}, {"model": str(tiny_vae), "scale": 1.0}]
    for codec in [cafm.make("Pixels"), *(cafm.make("VAE", **settings) for settings in others)]:
        with pytest.raises(UsageError, match="were packed with VAE"):
            check_codec(info, codec)
    with pytest.raises(UsageError, match="packed at size 8"):
        everything(tmp_path / "out", size=16)


def test_sits_latent_shape_needs_no_download():
    codec = cafm.make("VAE")
    assert codec.shape((3, 256, 256)) == (4, 32, 32) and "_network" not in vars(codec)


def test_a_run_trains_on_latents_only_with_their_codec(tiny_vae, tmp_path, capsys):
    np.save(tmp_path / "x.npy", IMAGES.numpy())
    assert pack(tmp_path / "x.npy", tmp_path / "data", "--vae", tiny_vae) == 0
    settings = [f"DATA={tmp_path / 'data'}", "STEPS=2", "BATCH=4", "Execution.previews=2"]
    command = [
        "train",
        "--gin=gin/small/fm.gin",
        f"--out={tmp_path / 'run'}",
        *(f"--set={s}" for s in settings),
    ]
    assert main(command) == 2 and "Set Data.codec=@VAE()" in capsys.readouterr().err
    assert main([*command, "--set=Data.codec=@VAE()", f"--set=VAE.model={tiny_vae}"]) == 0
    assert cafm.load(tmp_path / "run").sample().shape == (1, 3, 8, 8)
