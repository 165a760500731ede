"""Adapters on each diffusers family, against stock pipelines with tiny random weights."""

import ast
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import cafm
from cafm.cli import main
from tests.components.families.test_diffusers import PROMPTS, assert_same_pictures, drawn_by, noise_of
from tests.pipelines import NAMES

EVERY = [
    name if name == "flux" else pytest.param(name, marks=pytest.mark.slow) for name in (*NAMES, "zimage")
]


@pytest.fixture
def folder(name, tiny, request):
    return request.getfixturevalue("tiny_pipeline") if name == "zimage" else tiny(name)


def trained(name, folder, photos, tmp_path, *more):
    """gin/diffusers.gin as it ships, but short, and at a rate that changes the pictures."""
    packing = [] if name == "ddpm" else [f"--pipeline={folder}", "--encode-captions"]
    assert main(["pack", str(photos), f"{tmp_path}/shards", "--size=32", "--workers=1", *packing]) == 0
    settings = [
        f"INIT={folder}",
        f"DATA={tmp_path}/shards",
        "Shards.workers=0",
        "LORA=2",
        "BATCH=1",
        "STEPS=2",
    ]
    settings += [
        "WARMUP=0",
        "Alternating.ratio=1",
        "generator/Optimizer.rate=0.3",
        "Run.ema=0",
        "Execution.previews=1",
    ]
    steps = "Euler.steps=2" if name == "zimage" else "Scheduler.steps=2"
    return cafm.train("gin/diffusers.gin", [*settings, steps, *more], tmp_path / "run")


def exported(run, format, capsys):
    """Export, and return the pipeline that the printed advice leads to, with the options of its call."""
    import diffusers

    capsys.readouterr()
    assert main(["export", str(run), f"--format={format}"]) == 0
    advice = capsys.readouterr().out
    call = ast.parse(re.search(r"Use (.*\))", advice)[1]).body[0].value
    pipeline = getattr(diffusers, call.func.func.value.id).from_pretrained(call.func.args[0].value)
    pipeline.set_progress_bar_config(disable=True)
    if format == "lora":
        pipeline.load_lora_weights(re.search(r"load_lora_weights\('(.*)'\)", advice)[1])
    options = {keyword.arg: keyword.value.value for keyword in call.keywords}
    return pipeline, options | ({"prompt": "…", "num_inference_steps": 2} if call.args else {})


@pytest.mark.parametrize("name", EVERY)
def test_both_exports_draw_what_cafm_draws(name, folder, photos, tmp_path, monkeypatch, capsys):
    run = trained(name, folder, photos, tmp_path)
    model = cafm.load(run)
    ours = model.sample(prompt := None if name == "ddpm" else PROMPTS[0])
    for format in ("diffusers", "lora"):
        if (name, format) == ("ddpm", "lora"):
            assert main(["export", str(run), "--format=lora"]) == 2
            assert "--format diffusers" in capsys.readouterr().err
            continue
        pipeline, options = exported(run, format, capsys)
        assert_same_pictures(ours, drawn_by(pipeline, noise_of(model, 1), monkeypatch, **options))
    with torch.no_grad():
        for parameter in model.generator.parameters():
            parameter.zero_()
    assert (model.sample(prompt) - ours).abs().max() > 1 / 127.5  # the adapters do matter


@pytest.mark.parametrize("name", ["flux"])
def test_a_pipeline_that_has_moved_and_an_earlier_export(name, folder, photos, tmp_path, capsys):
    first = shutil.copytree(folder, tmp_path / "first")
    run = trained(name, first, photos, tmp_path, "Execution.preview_every=None")
    expected, moved = cafm.load(run).sample(PROMPTS), first.rename(tmp_path / "moved")
    assert cafm.load(run, pipeline=moved).sample(PROMPTS).equal(expected)

    export, file = ["export", str(run), "--format=lora"], run / "export/lora/pytorch_lora_weights.safetensors"
    statuses = [main(export)]
    export.append(f"--pipeline={moved}")
    statuses += [main(export), main(export), main([*export, "--overwrite"])]
    assert statuses == [2, 0, 2, 0] and all(key.startswith("transformer.") for key in load_file(file))
    file.write_bytes(b"the user's own")
    assert main([*export, "--overwrite"]) == 2 and file.read_bytes() == b"the user's own"
    assert main(["export", str(moved), "--format=lora"]) == 2 and "no adapters" in capsys.readouterr().err
