"""Each diffusers family against its stock pipeline, with tiny random weights."""

import ast
import functools
import re

import pytest
import torch

import cafm
from cafm.cli import main
from cafm.models.noise import Noise
from tests.helpers import relative_error
from tests.pipelines import NAMES

PROMPTS = ["a cat", "Two dogs on a long sofa"]
HEIGHT, WIDTH = 32, 64


@functools.cache
def stock(folder):
    import diffusers

    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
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


def short(folder, name):
    """The model with short captions, which only save time."""
    model = cafm.load(folder)
    if name != "ddpm":
        model = model.with_size(HEIGHT, WIDTH)
    if name not in ("ddpm", "sdxl"):
        model.conditioner = cafm.make("PipelinePrompts", **model.conditioner._spec.arguments | {"length": 40})
    return model


def call_options(name, guidance):
    if name == "ddpm":
        return {}
    options = {"prompt": PROMPTS, "height": HEIGHT, "width": WIDTH, "guidance_scale": guidance}
    if name == "qwen":
        options |= {"guidance_scale": None, "true_cfg_scale": guidance, "negative_prompt": ""}
    if name == "sana":
        options |= {"use_resolution_binning": False}
    return options | ({} if name == "sdxl" else {"max_sequence_length": 40})


@pytest.mark.parametrize(
    ("name", "guidance"), [("ddpm", 1), *((name, w) for name in NAMES[1:] for w in (1, 3))]
)
def test_images_are_the_pipelines(name, guidance, tiny, monkeypatch):
    model = with_steps(short(tiny(name), name), 4, guidance=guidance)
    options = call_options(name, guidance)
    expected = drawn_by(stock(tiny(name)), noise_of(model), monkeypatch, num_inference_steps=4, **options)
    assert_same_pictures(model.sample([None] * 2 if name == "ddpm" else PROMPTS), expected)


@pytest.mark.parametrize("name", NAMES)
def test_velocities_are_the_pipelines(name, tiny, monkeypatch):
    """The pipeline's own call of its network is recorded at the second of three steps."""
    model, pipeline, calls = short(tiny(name), name), stock(tiny(name)), []
    network = pipeline.unet if name in ("ddpm", "sdxl") else pipeline.transformer

    def record(_, arguments, keywords, output):
        given = [*arguments, *(keywords[key] for key in ("hidden_states", "timestep") if key in keywords)]
        calls.append((*given[:2], output[0]))

    with network.register_forward_hook(record, with_kwargs=True):
        drawn_by(pipeline, noise_of(model), monkeypatch, num_inference_steps=3, **call_options(name, 1))
    x, timestep, output = calls[1]
    t = timestep.flatten()[0].item()
    if name in ("flux", "qwen"):
        x, output = (
            pipeline._unpack_latents(v, HEIGHT, WIDTH, 8).reshape(2, *model.shape) for v in (x, output)
        )
    elif name in ("flux2", "klein"):
        x, output = (v.mT.reshape(2, *model.shape) for v in (x, output))
    elif name in ("sd3", "sana"):
        t /= 1000
    else:  # predicted noise: the velocity moves the implied sample and that noise along the path
        signal, t = pipeline.scheduler.alphas_cumprod[int(t)], (t + 1) / 1000
        alpha, sigma, d_alpha, d_sigma = model.generator.interpolant(torch.tensor(t))
        assert relative_error(torch.stack([alpha, sigma]) ** 2, torch.stack([signal, 1 - signal])) < 1e-6
        output = d_alpha * (x - sigma * output) / alpha + d_sigma * output
    assert relative_error(model.velocity(x, t, None if name == "ddpm" else PROMPTS), output) < 1e-5


@pytest.mark.parametrize("name", NAMES)
def test_a_family_packs_trains_and_exports_what_it_samples(name, tiny, photos, tmp_path, monkeypatch, capsys):
    packing = [] if name == "ddpm" else [f"--pipeline={tiny(name)}", "--encode-captions"]
    assert main(["pack", str(photos), f"{tmp_path}/shards", "--size=32", "--workers=1", *packing]) == 0
    quick = [f"DATA={tmp_path}/shards", "Shards.workers=0", "BATCH=2", "MICRO_BATCH=2", "Optimizer.rate=1e-2"]
    quick += ["Execution.preview_every=None", "Scheduler.steps=2"]
    files = ["gin/diffusers.gin", "gin/objectives/fm.gin"]
    fm = cafm.train(files, [*quick, f"INIT={tiny(name)}", "STEPS=1", "Run.ema=0"], tmp_path / "fm")
    turns = [
        "STEPS=2",
        "WARMUP=0",
        "Alternating.ratio=1",
        *(["Sampling.guidance=2"] if name != "ddpm" else []),
    ]
    run = cafm.train(files[0], [*quick, f"INIT={fm}", *turns], tmp_path / "cafm")
    weights = [
        torch.cat([p.flatten() for p in cafm.load(path).generator.parameters()])
        for path in (tiny(name), fm, run)
    ]
    assert (
        not weights[0].equal(weights[1]) and not weights[1].equal(weights[2]) and weights[2].isfinite().all()
    )

    capsys.readouterr()
    assert main(["export", str(run), "--format=diffusers"]) == 0
    call = ast.parse(re.search("Use (.*)", capsys.readouterr().out)[1]).body[0].value
    options = {keyword.arg: keyword.value.value for keyword in call.keywords}
    model, exported = cafm.load(run), run / "export" / "diffusers"
    assert type(stock(exported)).__name__ == call.func.func.value.id
    ours = model.sample(None if name == "ddpm" else PROMPTS[0])
    assert_same_pictures(ours, drawn_by(stock(exported), noise_of(model, 1), monkeypatch, **options))
    again = cafm.load(exported).generator.state_dict()
    assert all(tensor.equal(again[key]) for key, tensor in model.generator.state_dict().items())
