"""As a script: train and sample tiny pipelines on the fake GPU, with their own VAEs and text encoders."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import diffusers
import torch

from cafm.config.config import Config
from cafm.models import integrity
from cafm.training.experiment import assemble
from tests.fake_cuda.device import CUDA, FakeGPU
from tests.fake_cuda.rehearse import train

SMALL = [
    "DATA=None",
    "Shards.size=32",
    "BATCH=2",
    "MICRO_BATCH=2",
    "Scheduler.steps=2",
    "Execution.compile=False",
]


def rehearse(experiment, gpu):
    model, _ = train(experiment, gpu)
    prompts, calls = model.conditioner.examples(2), []
    if encoders := getattr(model.conditioner, "_network", None):
        assert {(p.device, p.dtype) for p in encoders.parameters()} == {(CUDA, torch.bfloat16)}
        encoders.cpu = lambda: calls.append("offload")  # a fake parameter cannot become a real one
    model.generator.register_forward_pre_hook(lambda *_: calls.append("step"))
    assert model.with_sampling(guidance=2 if encoders else 1).sample(prompts).device == CUDA
    assert calls == ["offload"] * bool(encoders) + ["step"] * 2


def whole_captions(pipeline, hidden_states, mask):
    """Qwen-Image's pipeline cuts each caption to its length, which the fake GPU does not know."""
    return list(hidden_states)


def main(*folders):
    experiments = [
        assemble(Config.load(["gin/diffusers.gin"], [f"INIT={folder}", *SMALL])) for folder in folders
    ]
    integrity.ThreadPoolExecutor = lambda _: nullcontext(SimpleNamespace(map=map))
    diffusers.QwenImagePipeline._extract_masked_hidden = whole_captions
    with FakeGPU() as gpu:
        for experiment in experiments:
            rehearse(experiment, gpu)


if __name__ == "__main__":
    main(*sys.argv[1:])
