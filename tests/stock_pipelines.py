"""Draws with diffusers' own pipelines, from cafm's noise."""

import ast
import functools
import re

import torch

import cafm
from cafm.cli import main
from cafm.models.noise import Noise

PROMPTS = ["a cat", "Two dogs on a long sofa"]


@functools.cache
def stock(folder, **options):
    import diffusers

    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **options)
    if isinstance(pipeline, diffusers.DDPMPipeline):
        pipeline = diffusers.DDIMPipeline(pipeline.unet, pipeline.scheduler)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def drawn_by(pipeline, noise, monkeypatch, **options):
    """The pipeline's images in [−1, 1], from our noise."""

    def given(shape, **_):
        return noise.reshape(shape)

    monkeypatch.setattr(f"{type(pipeline).__module__}.randn_tensor", given)
    if "prompt" in options:
        options["prompt"] = PROMPTS[: len(noise)]
        if "negative_prompt" in options:
            options["negative_prompt"] = [options["negative_prompt"]] * len(noise)
    else:
        options["batch_size"] = len(noise)
    return 2 * pipeline(output_type="pt", **options).images - 1


def noise_of(model, count=2):
    return Noise(0, range(count), model.shape, like=torch.zeros(()))()


def assert_same_pictures(ours, theirs, levels=0.1):
    assert theirs.std() > 0.02 and (ours.clamp(-1, 1) - theirs).abs().max() < levels / 127.5


def with_steps(model, steps, **changes):
    sampler = cafm.make("Scheduler", **model.sampling.sampler._spec.arguments | {"steps": steps})
    return model.with_sampling(sampler=sampler, **changes)


def assert_export_draws_alike(run, out, monkeypatch, capsys, levels=0.1):
    """Export a model, and call the result as the command advises."""
    capsys.readouterr()
    assert main(["export", str(run), "--format=diffusers", f"--out={out}"]) == 0
    call = ast.parse(re.search("Use (.*)", capsys.readouterr().out)[1]).body[0].value
    options, loading = (
        {k.arg: eval(ast.unparse(k.value)) for k in part.keywords} for part in (call, call.func)
    )
    model, pipeline = cafm.load(run), stock(out, **loading)
    assert type(pipeline).__name__ == call.func.func.value.id
    ours = model.sample(PROMPTS[0] if "prompt" in options else None)
    assert_same_pictures(ours, drawn_by(pipeline, noise_of(model, 1), monkeypatch, **options), levels)
    again = cafm.load(out).generator.state_dict()
    assert all(tensor.equal(again[key].to(tensor)) for key, tensor in model.generator.state_dict().items())
