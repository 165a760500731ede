"""Pipelines as people really have them: other layouts, schedulers and predictions, and those that are refused."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import cafm
from cafm import UsageError
from cafm.cli import main
from cafm.core.generator import Generator
from cafm.core.registry import find
from cafm.derivatives import reverse_mode
from cafm.models.pipelines import WEIGHTS
from tests.helpers import CPU, experiment_for
from tests.pipelines import save_tiny
from tests.stock_pipelines import (
    PROMPTS,
    assert_export_draws_alike,
    assert_same_pictures,
    drawn_by,
    noise_of,
    stock,
    with_steps,
)

SCHEDULER = "scheduler/scheduler_config.json"
SMALL = {"prompt": PROMPTS, "height": 32, "width": 32, "num_inference_steps": 3}


@pytest.fixture
def edited(tiny, tmp_path):
    """Copies a tiny pipeline, with changes to its JSON files."""

    def copy(name, changes=None):
        folder = shutil.copytree(tiny(name), tmp_path / name)
        for file, entries in (changes or {}).items():
            (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | entries))
        return folder

    return copy


def ours(folder, **changes):
    return with_steps(cafm.load(folder).with_size(32, 32), 3, **changes)


@pytest.mark.parametrize(
    "scheduler",
    [
        {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True, "timestep_spacing": "trailing"},
        {"prediction_type": "sample", "beta_schedule": "squaredcos_cap_v2"},
    ],
)
def test_other_predictions_and_schedules_give_ddims_images(scheduler, edited, monkeypatch):
    folder = edited("ddpm", {SCHEDULER: scheduler})
    model = ours(folder)
    expected = drawn_by(stock(folder), noise_of(model), monkeypatch, num_inference_steps=3)
    assert_same_pictures(model.sample([None] * 2), expected)


@pytest.mark.parametrize(
    "kind",
    ["DPMSolverMultistepScheduler", "HeunDiscreteScheduler", "PNDMScheduler", "UniPCMultistepScheduler"],
)
def test_a_pipelines_own_scheduler_is_followed(kind, edited, monkeypatch):
    changes = {"_class_name": kind, "use_karras_sigmas": kind.startswith("DPM"), "skip_prk_steps": True}
    folder = edited("sdxl", {SCHEDULER: changes, "model_index.json": {"scheduler": ["diffusers", kind]}})
    model = ours(folder, guidance=2)
    expected = drawn_by(stock(folder), noise_of(model), monkeypatch, **SMALL, guidance_scale=2)
    assert_same_pictures(model.sample(PROMPTS), expected)


def test_a_stochastic_schedulers_samples_do_not_depend_on_their_batch(tiny):
    model = cafm.load(tiny("ddpm")).with_size(8, 8)
    random, plain = (
        model.with_sampling(sampler=cafm.make("Scheduler", kind=kind, steps=3))
        for kind in ("DDPMScheduler", "DDIMScheduler")
    )
    together = random.sample([None] * 3)
    torch.testing.assert_close(together, random.sample([None] * 3, batch=1), atol=1e-4, rtol=0)
    assert (together - plain.sample([None] * 3)).abs().max() > 0.1


def test_exactly_predicted_noise_gives_the_exact_velocity():
    """For standard normal data the right noise is σ·x, and the velocity is 0."""
    path = cafm.make("NoiseSchedule")

    class Exact(torch.nn.Module):
        prediction = "noise"

        def forward(self, x, t, condition):
            return path(t).sigma[:, None] * x

    generator, x = Generator(Exact(), path), torch.randn(64, 1)
    assert generator(x, torch.linspace(0, 1, 64), None).abs().max() < 1e-3


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.integers(2, 1200),
    st.sampled_from(["linear", "scaled_linear", "squaredcos_cap_v2"]),
    st.booleans(),
)
def test_a_noise_schedule_passes_monotonically_through_diffusers_levels(levels, schedule, zero_snr):
    from diffusers import DDIMScheduler

    config = {"num_train_timesteps": levels, "beta_schedule": schedule, "rescale_betas_zero_snr": zero_snr}
    path = cafm.make("NoiseSchedule", **config)
    alpha = path(torch.arange(1, levels + 1, dtype=torch.float64) / levels).alpha
    torch.testing.assert_close(alpha**2, DDIMScheduler(**config).alphas_cumprod.double())
    t = torch.linspace(0, 1, 3001, dtype=torch.float64, requires_grad=True)
    alpha, sigma, d_alpha, d_sigma = path(t)
    assert (alpha[0], sigma[0]) == (1, 0) and (alpha * d_sigma - d_alpha * sigma > 0).all()
    torch.testing.assert_close(torch.autograd.grad(sigma.sum(), t)[0], d_sigma)


def test_the_flat_layout_of_2022_loads(tiny, edited):
    folder = edited("ddpm")
    for file in list(folder.glob("*/*")):
        file.rename(folder / file.name)
    for part in ("unet", "scheduler"):
        (folder / part).rmdir()
    old = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    tensors = load_file(folder / WEIGHTS)
    for new, name in old.items():
        tensors = {key.replace(new, name): tensor.clone() for key, tensor in tensors.items()}
    save_file(tensors, folder / WEIGHTS)
    assert ours(folder).sample().equal(ours(tiny("ddpm")).sample())


def test_a_folder_with_only_fp16_variants_loads_and_exports(tiny, tmp_path, monkeypatch, capsys):
    import diffusers

    pipeline = diffusers.DiffusionPipeline.from_pretrained(tiny("sdxl")).to(torch.float16)
    pipeline.save_pretrained(tmp_path / "half", variant="fp16", max_shard_size="20KB")
    pipeline.to(torch.float32).save_pretrained(tmp_path / "rounded")
    assert ours(tmp_path / "half").sample(PROMPTS).equal(ours(tmp_path / "rounded").sample(PROMPTS))
    monkeypatch.setattr(find("SDXLFamily").cls, "steps", 2)
    assert_export_draws_alike(tmp_path / "half", tmp_path / "out", monkeypatch, capsys)


def test_a_hub_name_fetches_no_variants_and_no_pickles(edited, photos, tmp_path, monkeypatch):
    folder = edited("sdxl")
    for file in list(folder.glob("*/*.safetensors")):
        for suffix in (".fp16.safetensors", ".bin"):
            shutil.copyfile(file, file.with_suffix(suffix))

    def snapshot_download(name, allow_patterns):
        for file in (file for pattern in allow_patterns for file in folder.glob(pattern)):
            (target := tmp_path / name / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
        return tmp_path / name

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert ours("owner/name").sample(PROMPTS).equal(ours(folder).sample(PROMPTS))
    fetched = {file.name.partition(".")[2] for file in (tmp_path / "owner/name").rglob("*.*")}
    assert fetched == {"json", "safetensors"}
    scoring = [f"--reference={photos}", "--extractor=Identity", "--metrics=KernelDistance", "--count=4"]
    assert main(["evaluate", "owner/name", *scoring, "--steps=1"]) == 0


@pytest.mark.parametrize("name", ["sdxl", "flux"])
def test_weights_stored_in_16_bits_may_stay_so_and_draw_the_same(name, edited):
    folder = edited(name)
    (file,) = folder.glob(f"[ut][nr]*/{WEIGHTS}")
    save_file({key: tensor.bfloat16() for key, tensor in load_file(file).items()}, file)
    wide, narrow = (with_steps(cafm.load(folder, narrow=on).with_size(32, 32), 2) for on in (False, True))
    assert narrow.sample("a cat").equal(wide.sample("a cat"))
    assert {p.dtype for p in narrow.generator.parameters()} == {torch.float32, torch.bfloat16}


def test_sd3_needs_no_t5(edited, monkeypatch):
    absent = dict.fromkeys(("text_encoder_3", "tokenizer_3"))
    folder = edited("sd3", {"model_index.json": {name: [None, None] for name in absent}})
    model = ours(folder)
    expected = drawn_by(stock(folder, **absent), noise_of(model), monkeypatch, **SMALL, guidance_scale=1)
    assert_same_pictures(model.sample(PROMPTS), expected)


def test_a_flux_without_a_guidance_input_is_guided_against_the_empty_prompt(edited, monkeypatch):
    changes = {
        "transformer/config.json": {"guidance_embeds": False},
        SCHEDULER: {"use_dynamic_shifting": False},
    }
    folder = edited("flux", changes)
    file = folder / "transformer" / WEIGHTS
    save_file({name: t.clone() for name, t in load_file(file).items() if "guidance" not in name}, file)
    model = ours(folder, guidance=2)
    options = model.conditioner.family.guidance_options(2, model.generator.network)
    assert_same_pictures(
        model.sample(PROMPTS), drawn_by(stock(folder), noise_of(model), monkeypatch, **SMALL, **options)
    )


def test_sanas_buckets_fit_its_stride(photos, tmp_path, capsys):
    folder = save_tiny("sana", tmp_path / "sana", depth=6)
    packing = ["--size=96", "--buckets", "--workers=1"]
    assert main(["pack", str(photos), f"{tmp_path}/latents", *packing, f"--pipeline={folder}"]) == 0
    data = experiment_for("gin/diffusers.gin", f"INIT={folder}", f"DATA={tmp_path}/latents").data
    assert {tuple(data.encode(fields, CPU).shape[2:]) for fields in data.source.once()} == {
        (3, 3),
        (2, 4),
        (4, 2),
    }
    assert main(["pack", str(photos), f"{tmp_path}/pixels", *packing]) == 0
    with pytest.raises(UsageError, match=r"multiples of 32.*--pipeline"):
        experiment_for("gin/diffusers.gin", f"INIT={folder}", f"DATA={tmp_path}/pixels")


def test_a_silent_head_of_sanas_linear_attention_leaves_ds_gradients_finite(tiny):
    """It divides 0 by 1e-15."""
    network = cafm.make(
        "Sana", **cafm.load(tiny("sana")).generator.network._spec.arguments | {"output": "scalar"}
    )
    network.model.transformer_blocks[0].attn1.to_q.weight.data[:8] = 0
    x, t = torch.randn(2, 4, 4, 4), torch.rand(2)
    reverse_mode(
        network, x, t, network.example_condition(2), torch.randn(1, *x.shape)
    ).logits.sum().backward()
    assert all(p.grad.isfinite().all() for p in network.parameters() if p.grad is not None)


@pytest.mark.parametrize(
    ("name", "file", "entries", "message"),
    [
        (
            "sdxl",
            "model_index.json",
            {"_class_name": "StableDiffusionPipeline"},
            "reads: DDIMPipeline, .*SanaPipeline",
        ),
        ("sdxl", "model_index.json", {"_class_name": ["pipeline", "Own"]}, "cafm reads: DDIMPipeline"),
        ("sdxl", "model_index.json", {"text_encoder": ["own_module", "Encoder"]}, "runs no code"),
        ("sdxl", SCHEDULER, {"_class_name": "EDMDPMSolverMultistepScheduler"}, "cannot follow the EDM"),
        ("sdxl", "unet/config.json", {"time_cond_proj_dim": 256}, "distilled for a few steps"),
        ("sana", SCHEDULER, {"use_flow_sigmas": False}, "another path"),
        ("sd3", SCHEDULER, {"invert_sigmas": True}, "another path"),
        ("flux", "transformer/config.json", {"quantization_config": {"load_in_4bit": True}}, "quantized"),
        ("klein", "model_index.json", {"is_distilled": True}, "base model"),
        ("ddpm", "unet/config.json", {"out_channels": 6}, "other output than input"),
        ("ddpm", "unet/config.json", {"num_class_embeds": 10}, "takes classes"),
        ("ddpm", SCHEDULER, {"beta_schedule": "sigmoid"}, "beta_schedule must be one of"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(name, file, entries, message, edited):
    with pytest.raises(UsageError, match=message):
        cafm.load(edited(name, {file: entries})).condition(None)


@pytest.mark.parametrize("part", ["unet", "vae", "text_encoder"])
def test_pickled_weights_are_never_read(part, edited, tmp_path):
    folder = edited("sdxl")
    (file,) = (folder / part).glob("*.safetensors")
    torch.save(load_file(file), file.with_name("pytorch_model.bin" if "text" in part else f"{file.stem}.bin"))
    file.unlink()
    with pytest.raises(UsageError, match="safetensors"):
        ours(folder).sample("a cat")
    assert main(["export", str(folder), "--format=diffusers", f"--out={tmp_path / 'out'}"]) == 2


@pytest.mark.parametrize(
    "file", ["text_encoder/config.json", "tokenizer/tokenizer_config.json", "tokenizer/tokenizer.json"]
)
def test_a_missing_file_is_not_replaced_by_defaults(file, edited):
    folder = edited("sdxl", {"model_index.json": {"tokenizer": ["transformers", "CLIPTokenizer"]}})
    (folder / file).unlink()
    with pytest.raises(UsageError, match="is missing"):
        ours(folder).sample("a cat")


def test_an_export_is_refused_if_the_pipeline_would_draw_something_else(tiny, photos, tmp_path, capsys):
    assert main(["pack", str(photos), f"{tmp_path}/shards", "--size=32", "--workers=1"]) == 0
    quick = [
        f"INIT={tiny('sd3')}",
        f"DATA={tmp_path}/shards",
        "STEPS=1",
        "BATCH=1",
        "Execution.preview_every=None",
    ]
    run = cafm.train(
        ["gin/diffusers.gin", "gin/objectives/fm.gin"], [*quick, "VAE.scale=2"], tmp_path / "run"
    )
    assert main(["export", str(run), "--format=diffusers"]) == 2
    assert "not scaled as its VAE states" in capsys.readouterr().err


def test_a_pipeline_of_pixels_has_nothing_to_encode(tiny, photos, tmp_path, capsys):
    assert main(["pack", str(photos), f"{tmp_path}/out", "--size=32", f"--pipeline={tiny('ddpm')}"]) == 2
    assert "Leave --pipeline out" in capsys.readouterr().err


@pytest.mark.slow
def test_the_real_ddpm_draws_ddims_pictures_and_returns_after_post_training(tmp_path, monkeypatch, capsys):
    import diffusers
    from huggingface_hub import snapshot_download

    name = "google/ddpm-cifar10-32"
    folder = snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    pipeline, model = diffusers.DDIMPipeline.from_pretrained(folder, use_safetensors=True), cafm.load(name)
    assert_same_pictures(model.sample(), drawn_by(pipeline, noise_of(model, 1), monkeypatch), levels=8)

    quick = ["STEPS=2", "WARMUP=0", "Alternating.ratio=1", "BATCH=1", "Run.ema=0", "Scheduler.steps=10"]
    assert main(["pack", "digits", f"{tmp_path}/shards", "--size=32", "--channels=3", "--workers=1"]) == 0
    settings = [
        f"INIT={name}",
        "PRECISION=float32",
        f"DATA={tmp_path}/shards",
        *quick,
        "Execution.preview_every=None",
    ]
    run = cafm.train("gin/diffusers.gin", settings, tmp_path / "run")
    assert_export_draws_alike(run, tmp_path / "export", monkeypatch, capsys, levels=8)
