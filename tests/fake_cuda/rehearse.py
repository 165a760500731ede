"""As a script: train, sample and score one full-size recipe on the fake GPU, and print its memory as JSON."""

import json
import sys
import tempfile
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict

import cafm
from cafm.config.config import Config
from cafm.core.registry import find, spec_of
from cafm.models import integrity
from cafm.parallel.world import World
from cafm.training.experiment import assemble
from cafm.training.memory import estimate
from cafm.training.trainer import Trainer
from tests.fake_cuda.device import CUDA, FakeGPU


def replace_downloads(pipeline):
    """Small random networks take the place of the VAE and the text encoder, which `cafm check` leaves out."""
    import diffusers
    import transformers

    def autoencoder(codec):
        blocks = {f"{way}_block_types": (f"{name}Block2D",) * 4 for way, name in WAYS.items()}
        sizes = {"block_out_channels": (4,) * 4, "norm_num_groups": 2, "latent_channels": codec._geometry[0]}
        return diffusers.AutoencoderKL(**blocks, **sizes).eval().requires_grad_(False)

    def load_part(prompts, cls, subfolder, dtype=None):
        if dtype is None:
            return transformers.AutoTokenizer.from_pretrained(Path(pipeline, subfolder))
        return Encoder(300, prompts.width, dtype=dtype)

    WAYS = {"down": "DownEncoder", "up": "UpDecoder"}
    vae = find("VAE").cls
    vae._network = cached_property(autoencoder)
    vae._network.__set_name__(vae, "_network")
    find("Prompts").cls._load_part = load_part


class Encoder(torch.nn.Embedding):
    def forward(self, input_ids, attention_mask, **options):
        return SimpleNamespace(hidden_states=[super().forward(input_ids) * attention_mask[..., None]] * 2)


def batch_of(experiment):
    """As a source delivers it, with captions of the greatest length."""
    count = experiment.data.batch
    return TensorDict(
        x=torch.zeros(count, *experiment.data.info.shape, dtype=torch.uint8),
        label=torch.zeros(count, dtype=torch.long),
        text=NonTensorStack(*["a long caption " * 50] * count),
        batch_size=[count],
    )


def train(experiment, gpu):
    """One step of each player. Returns the model, and the most bytes that were held."""
    trainer = Trainer(experiment, World(CUDA), resuming=True)
    conditioner, call = experiment.data.conditioner, type(experiment.data.conditioner).__call__
    if hasattr(conditioner, "encode"):  # the fake GPU would say that every caption is dropped
        type(conditioner).__call__ = lambda self, fields, drop: call(self, fields, Undropped(drop))
    for player in trainer.players:
        trainer.run.schedule = lambda _, player=player: player
        _, records = trainer.step(0, trainer.micro_batches(0, batch_of(experiment)))
        assert {value.device for record in records for value in record.values()} == {CUDA}
    type(conditioner).__call__ = call
    return trainer.model, gpu.peak


class Undropped(list):
    def __init__(self, drop):
        super().__init__([False] * len(drop))
        self.device = drop.device

    def tolist(self):
        return self


def sample_and_score(model, inception):
    sampler = spec_of(model.sampling.sampler)
    steps = min(3, sampler.arguments["steps"])
    model = model.with_sampling(sampler=cafm.make(sampler.name, **{**sampler.arguments, "steps": steps}))
    assert model.with_sampling(guidance=2).sample(model.conditioner.examples(2)).device == CUDA
    with tempfile.TemporaryDirectory() as folder:
        channels, height, width = model.sample_shape
        np.savez(f"{folder}/real.npz", np.zeros((10, height, width, channels), np.uint8))
        extractor = cafm.make("Inception", weights=inception)
        evaluation = cafm.make("Evaluation", reference=f"{folder}/real.npz", samples=10, extractor=extractor)
        return list(evaluation.score(model).values)


def main(file, pipeline, inception):
    def build(*overrides):
        return assemble(Config.load([file], ["INIT=None", "DATA=None", *overrides]), strict=False)

    replace_downloads(pipeline)
    two_passes = f"BATCH={2 * build().execution.micro_batch}"
    expected = estimate(build(two_passes), ranks=1)
    plain, traced = (build(two_passes, f"Execution.compile={on}") for on in (False, True))
    torch.compile = lambda graph, **_: lambda *tensors: graph(*tensors)  # what Inductor would be given
    # The fake GPU is a dispatch mode, which other threads do not see.
    integrity.ThreadPoolExecutor = lambda _: nullcontext(SimpleNamespace(map=map))
    with FakeGPU() as gpu:
        model, peak = train(plain, gpu)
        scores = sample_and_score(model, inception)
        train(traced, gpu)
    print(json.dumps({"peak": peak, **expected._asdict(), "scores": scores}))


if __name__ == "__main__":
    main(*sys.argv[1:])
