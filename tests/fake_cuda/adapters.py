"""As a script: post-train a full-size pipeline with LoRA on the fake GPU, and print its memory as JSON.

    python -m tests.fake_cuda.adapters flux [NAME=VALUE ...]

The run is gin/diffusers.gin at 512 px, on stored captions of the greatest length.
"""

import json
import sys
import tempfile
from pathlib import Path

import diffusers
import torch
from tensordict import NonTensorStack, TensorDict
from torch import nn

import cafm
from cafm.config.config import Config
from cafm.core.state_dicts import tensors_of
from cafm.core.stored import StoredModel
from cafm.models.pipelines import describe
from cafm.parallel.world import World
from cafm.training.experiment import assemble
from cafm.training.memory import estimate, estimate_storage
from cafm.training.trainer import Trainer
from tests import pipelines
from tests.fake_cuda.device import CUDA, FakeGPU
from tests.fake_cuda.rehearse import Undropped

# diffusers' class, whose defaults are the full size; what the release adds; the weights of its text encoders
MODELS = {
    "zimage": ("ZImageTransformer2DModel", {}, 4.0e9),
    "flux": ("FluxTransformer2DModel", {"guidance_embeds": True}, 4.9e9),
}
FULL_VAE = {"block_out_channels": [128, 256, 512, 512], "latent_channels": 16, "layers_per_block": 2}


def full_size_start(name, folder):
    """A tiny pipeline with the configuration of the real one, and weights that have shapes only."""
    pipelines.save_tiny(name, folder)
    architecture, released, _ = MODELS[name]
    with torch.device("meta"):
        getattr(diffusers, architecture)(**released).save_config(folder / "transformer")
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    diffusers.AutoencoderKL(**blocks, **FULL_VAE).save_pretrained(folder / "vae")
    family, card = describe(folder)
    start = StoredModel(folder, {}, card, family=family)
    with torch.device("meta"):
        start.tensors.update(tensors_of(start.build("network")))
    return start


def use_encoder_of(weights, conditioner):
    """A block of memory stands in for the text encoders."""

    def load(dtype):
        return nn.ParameterList([torch.empty(int(weights), dtype=dtype, device=CUDA)])

    def run(prompts, device):
        return list(stored_features(conditioner, len(prompts)).to(device))

    conditioner._load, conditioner._run = load, run


def stored_features(conditioner, count):
    """A pooled vector is stored as one more token."""
    tokens = conditioner.length + bool(getattr(conditioner, "pooled_width", 0))
    return torch.zeros(count, tokens, conditioner.width, dtype=torch.bfloat16)


def main(name, *overrides):
    with tempfile.TemporaryDirectory() as folder:
        start = full_size_start(name, Path(folder))
        settings = [
            f"INIT={folder}",
            "DATA=None",
            "Shards.size=512",
            "Shards.classes=0",
            "LORA=16",
            "BATCH=1",
        ]
        config = Config.load(["gin/diffusers.gin"], [*settings, "Execution.compile=False", *overrides])
        checked, experiment = (assemble(config, strict=False, start=start) for _ in range(2))
        result = {"checkpoint": estimate_storage(checked, 1).checkpoint, **estimate(checked, 1)._asdict()}
        conditioner = experiment.data.conditioner
        use_encoder_of(MODELS[name][2], conditioner)
        call = type(conditioner).__call__
        type(conditioner).__call__ = lambda self, fields, drop: call(self, fields, Undropped(drop))
        features = stored_features(conditioner, 1)
        fields = TensorDict(
            x=torch.zeros(1, 3, 512, 512, dtype=torch.uint8),
            text=NonTensorStack("a caption"),
            features=features,
            tokens=torch.full((1,), features.shape[1]),
            batch_size=[1],
        )
        with FakeGPU() as gpu:

            def peak_of(work):
                gpu.peak = gpu.held
                work()
                return gpu.peak

            trainer = Trainer(experiment, World(CUDA), resuming=True)
            result["encoding"] = peak_of(lambda: list(trainer.micro_batches(0, fields)))
            for player in trainer.players:
                trainer.run.schedule = lambda _, player=player: player
                result[player] = peak_of(lambda: trainer.step(0, trainer.micro_batches(0, fields)))
            model = trainer.model.with_sampling(guidance=2, sampler=cafm.make("Euler", steps=1))
            result["preview"] = peak_of(
                lambda: model.sample(conditioner.examples(experiment.execution.previews))
            )
    print(json.dumps({key: round(size / 2**30, 2) for key, size in result.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
