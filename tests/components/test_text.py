"""From a Z-Image folder and captioned photos to samples and an export."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import cafm
from cafm import UsageError
from cafm.cli import main
from cafm.models.files import card_of, write_model
from cafm.models.noise import Noise
from cafm.training.logs import read_metrics
from cafm.training.start import starting_values
from tests.data.helpers import pack
from tests.helpers import assert_identical, experiment_for, final_state, relative_error, trainer_for
from tests.parallel.launch import finish, free_port, on_loopback, saved_state, start
from tests.zimage import PROMPTS, save_pipeline, short_run

FM, CAFM = "gin/zimage/fm.gin", "gin/zimage/cafm.gin"
TURNS = ["WARMUP=1", "Alternating.ratio=1"]


@pytest.fixture(scope="module")
def packed(photos, tiny_pipeline, tmp_path_factory):
    root = tmp_path_factory.mktemp("packed")
    ways = {"pixels": [], "encoded": ["--pipeline", tiny_pipeline, "--encode-captions"]}
    for name, options in ways.items():
        assert pack(photos, root / name, "--size=48", "--buckets", "--shard-size=12", *options) == 0
    return root


@pytest.fixture(scope="module")
def study(packed, tiny_pipeline, tmp_path_factory):
    overrides = short_run(tiny_pipeline, packed / "encoded", *(f"cafm/{text}" for text in TURNS))
    overrides += ["cafm/Execution.preview_every=4", "Execution.previews=2", "fm/Run.ema=0"]
    return cafm.train("gin/zimage.gin", overrides, tmp_path_factory.mktemp("study"))


def test_the_recipe_takes_every_part_from_its_starting_folder(study, tiny_pipeline):
    assert [line.split(",")[0] for line in (study / "results.csv").read_text().split()] == [
        *("run", "fm", "cafm", "fm_control")
    ]
    model, start = cafm.load(study / "cafm"), cafm.load(tiny_pipeline)
    assert (model.codec, model.conditioner.model) == (start.codec, str(tiny_pipeline))
    assert (model.codec.scale, model.codec.shift, model.shape) == (0.7, 0.2, (4, 6, 6))
    weights = [torch.cat([p.flatten() for p in m.generator.parameters()]) for m in (model, start)]
    assert 0 < relative_error(*weights) < 0.01
    assert (study / "samples.png").exists()


def test_the_discriminator_starts_from_the_generator_but_for_its_head(packed, tiny_pipeline):
    _, (network, values) = starting_values(
        experiment_for(CAFM, *short_run(tiny_pipeline, packed / "pixels", *TURNS))
    )
    assert {name for name in network.state_dict() if not name.startswith("out.")} == values.keys()


@pytest.mark.parametrize("guidance", [1, 4])
def test_an_exported_pipeline_draws_our_images(study, guidance, tmp_path):
    from diffusers import ZImagePipeline

    assert main(["export", str(study / "cafm"), "--format=diffusers", f"--out={tmp_path}"]) == 0
    model = cafm.load(study / "cafm").with_size(32, 48).with_sampling(guidance=guidance)
    noise = Noise(5, range(4), model.shape, like=torch.zeros(()))()
    options = {"height": 32, "width": 48, "num_inference_steps": 3, "guidance_scale": guidance - 1}
    theirs = ZImagePipeline.from_pretrained(tmp_path)(
        list(PROMPTS), latents=noise, output_type="pt", **options
    )
    ours = (model.sample(PROMPTS, seed=5) / 2 + 0.5).clamp(0, 1)
    assert ours.std(0).mean() > 0.01
    assert (ours - theirs.images).abs().max() < 0.1 / 255
    assert_identical(cafm.load(tmp_path).generator.state_dict(), model.generator.state_dict())


def test_an_export_holds_the_decoder_that_samples_use(tiny_pipeline, tmp_path):
    decoder = save_pipeline(tmp_path / "other", seed=1) / "vae"
    model = cafm.load(tiny_pipeline).with_sampling(decoder=str(decoder))
    write_model(tmp_path / "model.safetensors", model.generator.network.state_dict(), card_of(model))
    assert main(["export", str(tmp_path), "--format=diffusers"]) == 0
    x = torch.ones(1, 4, 2, 2)
    exported = cafm.load(tmp_path / "export" / "diffusers").codec.decode(x)
    assert exported.equal(model.decoder.decode(x)) and not exported.equal(model.codec.decode(x))


def test_an_export_replaces_only_what_it_may(study, tiny_pipeline, tmp_path, capsys):
    def export(out, *options):
        return main(["export", str(study / "fm"), "--format=diffusers", f"--out={out}", *options])

    assert export(tmp_path / "out") == 0
    (tmp_path / "out" / "README.md").write_text("mine")
    assert [export(tmp_path / "out"), export(tmp_path / "out", "--overwrite")] == [2, 0]
    assert (tmp_path / "out" / "README.md").read_text() == "mine"
    assert [export(tmp_path, "--overwrite"), export(tiny_pipeline, "--overwrite")] == [2, 2]
    assert "holds parts of the model itself" in capsys.readouterr().err


def test_stored_latents_and_features_train_like_pixels_and_captions(packed, tiny_pipeline, tmp_path):
    losses = []
    for name in ("pixels", "encoded"):
        # Both draw the same numbers if nothing is mirrored.
        run = cafm.train(FM, short_run(tiny_pipeline, packed / name, "Data.dropout=0.5"), tmp_path / name)
        losses.append([row["generator/loss"] for row in read_metrics(run / "metrics.jsonl")])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_features_of_another_encoder_are_refused(packed, tiny_pipeline, tmp_path):
    other = f"Prompts.model={save_pipeline(tmp_path, seed=1)}"
    with pytest.raises(UsageError, match="captions in DATA were encoded by"):
        experiment_for(FM, *short_run(tiny_pipeline, packed / "encoded", other))


def test_a_resumed_run_equals_an_unbroken_one(packed, tiny_pipeline, tmp_path):
    overrides = short_run(tiny_pipeline, packed / "pixels", *TURNS)
    cafm.train(CAFM, [*overrides, "STEPS=3"], tmp_path / "broken")
    assert_identical(
        *(final_state(cafm.train(CAFM, overrides, tmp_path / name)) for name in ("broken", "whole"))
    )


def test_two_sharded_ranks_with_checkpointing_equal_one_plain_process(packed, tiny_pipeline, tmp_path):
    """With β₁ above 0 the first moments hold every step's gradients. Ranks pad their captions differently."""
    exact = [*TURNS, "PRECISION=float64", "Optimizer.betas=(0.5, 0.9)", "Prompts.rounding=32"]
    overrides = short_run(tiny_pipeline, packed / "encoded", *exact)
    runs = [(CAFM, [*overrides, f"JVP.mode={mode}"], tmp_path / mode) for mode in ("reverse", "forward")]
    finish(start(runs, on_loopback(free_port())))
    alone = cafm.train(CAFM, [*overrides, "Execution.recompute=False"], tmp_path / "alone")

    def numbers(folder):
        moments = [t.flatten() for name, t in saved_state(folder).items() if "first_moment" in name]
        rows = read_metrics(folder / "metrics.jsonl")
        return torch.cat(moments), torch.tensor(
            [v for row in rows for k, v in row.items() if k.endswith("/loss")]
        )

    for *_, folder in runs:
        errors = list(map(relative_error, numbers(folder), numbers(alone)))
        assert max(errors) < 1e-5  # diffusers' norms round to float32


def sample(model, out, *options):
    return main(["sample", str(model), f"--out={out}", "--size=16", "--steps=1", *map(str, options)])


def pixels(path):
    return np.asarray(Image.open(path))


def test_prompts_from_the_command_line_and_from_files(tiny_pipeline, tmp_path, capsys):
    (tmp_path / "a.txt").write_bytes('7\r\n\r\nGröße, "quoted"\r\n'.encode("utf-8-sig"))
    assert sample(tiny_pipeline, tmp_path / "file", "--prompts", tmp_path / "a.txt", "--guidance=2") == 0
    assert (
        sample(
            tiny_pipeline, tmp_path / "again", "--prompts", tmp_path / "file/prompts.jsonl", "--guidance=2"
        )
        == 0
    )
    given = ["--prompt", "7", 'Größe, "quoted"', "--count=2", "--guidance=2"]
    assert sample(tiny_pipeline, tmp_path / "given", *given) == 0
    assert len({(tmp_path / name / "grid.png").read_bytes() for name in ("file", "again", "given")}) == 1
    assert sample(tiny_pipeline, tmp_path / "given", *given, "--size", 32, 16) == 2
    assert "differ in: shape" in capsys.readouterr().err
    assert sample(tiny_pipeline, tmp_path / "wide", *given, "--size", 32, 16) == 0
    assert pixels(tmp_path / "wide/images/000000.png").shape == (16, 32, 3)


def test_half_an_emoji_in_a_prompt_is_sampled(tiny_pipeline, tmp_path):
    (tmp_path / "cut.jsonl").write_text(json.dumps({"prompt": "a cat \ud83d"}))
    assert sample(tiny_pipeline, tmp_path / "out", "--prompts", tmp_path / "cut.jsonl") == 0


def test_a_run_outlives_the_move_of_its_pipeline(packed, tiny_pipeline, tmp_path):
    old = shutil.copytree(tiny_pipeline, tmp_path / "old")
    run = cafm.train(FM, short_run(old, packed / "encoded", "STEPS=1"), tmp_path / "run")
    expected = cafm.load(run).sample("a cat")
    new = old.rename(tmp_path / "new")
    assert cafm.load(run, pipeline=new).sample("a cat").equal(expected)
    assert [sample(run, tmp_path / "out", *more) for more in ([], ["--pipeline", new])] == [2, 0]
    assert main(["export", str(run), "--format=diffusers", f"--pipeline={new}"]) == 0
    moved = short_run(run, packed / "encoded", f"VAE.model={new}", f"Prompts.model={new}")
    assert experiment_for(FM, *moved).data.codec.scale == 0.7


def test_genevals_layout(tiny_pipeline, tmp_path):
    rows = [
        {"tag": "colors", "include": [{"class": "cow", "count": 1}], "prompt": text} for text in PROMPTS[:2]
    ]
    (tmp_path / "long.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    for _ in range(2):  # a finished job lays its images out again
        shutil.rmtree(tmp_path / "out/geneval", ignore_errors=True)
        assert sample(tiny_pipeline, tmp_path / "out", "--geneval", tmp_path / "long.jsonl") == 0
    second = tmp_path / "out/geneval/00001"
    assert json.loads((second / "metadata.jsonl").read_text()) == rows[1]
    assert sorted(path.name for path in (second / "samples").iterdir()) == [f"000{n}.png" for n in range(4)]
    model = cafm.load(tiny_pipeline).with_size(16, 16).with_sampling(sampler=cafm.make("Euler", steps=1))
    expected = model.sampling.to_bytes(model.sample_batch([PROMPTS[1]], [6], seed=0))[0].permute(1, 2, 0)
    assert np.abs(pixels(second / "samples/0002.png").astype(int) - expected.numpy()).max() <= 1


def test_dpg_benchs_layout(tiny_pipeline, tmp_path):
    for name in ("10", "partiprompts3", "._10"):
        (tmp_path / f"{name}.txt").write_text(f"prompt {name}\n")
    assert sample(tiny_pipeline, tmp_path / "out", "--dpg", tmp_path) == 0
    assert sorted(path.name for path in (tmp_path / "out/dpg").iterdir()) == ["10.png", "partiprompts3.png"]
    tiles = [pixels(tmp_path / f"out/images/00000{n}.png") for n in range(4, 8)]
    expected = np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])])
    assert np.array_equal(pixels(tmp_path / "out/dpg/partiprompts3.png"), expected)


def test_the_papers_recipe_has_the_published_size_without_a_download():
    experiment = experiment_for(CAFM)
    generator = experiment.models["generator"]
    assert sum(p.numel() for p in generator.parameters() if p.is_meta) == 6_154_908_736
    assert experiment.data.shape == (16, 64, 64)


def test_the_small_study_learns_to_follow_prompts(tmp_path):
    quick = [
        "fm/STEPS=300",
        "cafm/STEPS=19",
        "cafm/WARMUP=2",
        "Evaluation.samples=200",
        "Classifier.steps=200",
    ]
    study = cafm.train(
        "gin/small/text.gin", [*quick, "Euler.steps=8", "Execution.preview_every=None"], tmp_path
    )
    for run in ("fm", "cafm"):
        assert (
            json.loads((study / run / "scores.json").read_text())["values"]["accuracy"] > 0.4
        )  # chance: 0.1
    assert main(["export", str(study / "cafm"), "--format=diffusers"]) == 2


def test_compiled_training_sees_one_caption_length_and_sampling_no_padding(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda graph, **options: graph)
    trainer = trainer_for(
        "gin/small/text/fm.gin", "BATCH=2", "MICRO_BATCH=1", "Execution.compile=True", "Data.dropout=0"
    )
    fields = trainer.data.conditioner.parse(["one", "a rather longer caption than that"])
    fields["x"] = torch.zeros(2, 1, 14, 14)
    masks = [batch.condition["mask"] for batch in trainer.micro_batches(1, fields)]
    assert [(mask.shape[1], int(mask.sum())) for mask in masks] == [(32, 2), (32, 7)]
    assert trainer.model.condition("one")["mask"].shape == (1, 2)
