"""Each diffusers family against its stock pipeline, with tiny random weights."""

import json
import math

import pytest
import torch

import cafm
from cafm.cli import main
from cafm.utils.randomness import seeded
from tests.helpers import CPU, experiment_for, relative_error
from tests.parallel.launch import finish, free_port, on_loopback, saved_state, start
from tests.pipelines import FILE, NAMES, QUICK, TURNS, packed
from tests.stock_pipelines import (
    PROMPTS,
    assert_export_draws_alike,
    assert_same_pictures,
    drawn_by,
    noise_of,
    stock,
    with_steps,
)

HEIGHT, WIDTH = 32, 64


def slow_except(*quick):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in NAMES]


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


@pytest.mark.parametrize("name", NAMES)
def test_images_are_the_pipelines(name, tiny, monkeypatch):
    guidance = 1 if name == "ddpm" else 3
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


@pytest.mark.parametrize("name", slow_except("flux"))
def test_a_family_packs_trains_scores_and_exports(name, tiny, photos, tmp_path, monkeypatch, capsys):
    quick = [*packed(name, tiny(name), photos, tmp_path / "shards"), "Optimizer.rate=1e-2"]
    fm = cafm.train([FILE, "gin/objectives/fm.gin"], [*quick, "STEPS=1", "Run.ema=0"], tmp_path / "fm")
    guided = ["Sampling.guidance=2"] if name != "ddpm" else []
    run = cafm.train(FILE, [*quick, *TURNS, f"INIT={fm}", *guided], tmp_path / "cafm")
    first, matched, final = (
        torch.cat([p.flatten() for p in cafm.load(path).generator.parameters()])
        for path in (tiny(name), fm, run)
    )
    assert not first.equal(matched) and not matched.equal(final) and final.isfinite().all()
    assert_export_draws_alike(run, tmp_path / "export", monkeypatch, capsys)

    scoring = [
        f"--reference={photos}",
        "--extractor=Identity",
        "--count=8",
        "--metrics=KernelDistance",
        "--json",
    ]
    assert main(["evaluate", str(run), *scoring]) == 0
    assert all(map(math.isfinite, json.loads(capsys.readouterr().out)["values"].values()))


@pytest.mark.parametrize("name", slow_except("sd3"))
def test_stored_latents_and_features_equal_fresh_ones(name, tiny, photos, tmp_path):
    """Half of the captions are dropped. The encoders are gone once the stored features are in use."""
    assert main(["pack", str(photos), f"{tmp_path}/pixels", "--size=32", "--workers=1"]) == 0
    settings, batches = (
        [*packed(name, tiny(name), photos, tmp_path / "stored"), "BATCH=4", "Data.dropout=0.5"],
        [],
    )
    for shards in ("pixels", "stored"):
        data = experiment_for(FILE, *settings, f"DATA={tmp_path / shards}").data
        with seeded(CPU, 0):
            batches.append(data.prepare(next(data.source.once(4)), CPU))
    torch.testing.assert_close(*batches, atol=1e-4, rtol=1e-4)
    assert getattr(data.conditioner, "_network", None) is None


@pytest.mark.slow
def test_two_sharded_ranks_with_checkpointing_equal_one_plain_process(tiny, photos, tmp_path):
    """With β₁ above 0 the first moments hold every step's gradients. Ranks pad their captions differently."""
    exact = [*TURNS, "STEPS=3", "MICRO_BATCH=1", "PRECISION=float64", "Optimizer.betas=(0.5, 0.9)"]
    assert main(["pack", str(photos), f"{tmp_path}/shards", "--size=32", "--workers=1"]) == 0
    runs = []
    for name in (name for name in NAMES if name != "klein"):
        own = {"ddpm": ["Execution.preview_every=3"], "sdxl": []}.get(name, ["PipelinePrompts.length=48"])
        settings = [
            f"DATA={tmp_path}/shards",
            f"INIT={tiny(name)}",
            *QUICK,
            "Scheduler.steps=2",
            *exact,
            *own,
        ]
        runs.append((FILE, settings, tmp_path / name))
    finish(start(runs, on_loopback(free_port())))

    def moments(state, player):
        """The gradient of the head's last layer would outweigh all others."""
        chosen = (name for name in state if name.startswith(player) and "head.proj" not in name)
        return torch.cat([state[name].flatten() for name in chosen if "first_moment" in name])

    errors = {}
    for _, settings, folder in runs:
        alone = cafm.train(FILE, [*settings, "Execution.recompute=False"], folder.with_suffix(".alone"))
        states = saved_state(folder), saved_state(alone)
        for player in ("generator", "discriminator"):
            errors[folder.name, player] = relative_error(*(moments(state, player) for state in states))
    assert max(errors.values()) < 1e-5, errors  # diffusers' norms and sinusoids round to float32
