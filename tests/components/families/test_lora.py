"""Adapters on each diffusers family, against stock pipelines with tiny random weights."""

import ast
import copy
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import cafm
from cafm.cli import main
from cafm.core.contracts.options import NetworkOptions
from cafm.core.state_dicts import plain_name
from cafm.derivatives import reverse_mode, runner
from cafm.derivatives.staged import prepare
from cafm.models.adapters import adaptable_layers, add_adapters, attach_base
from cafm.models.files import read_weights
from cafm.training.costs import can_compile
from tests.helpers import labels, randomized, relative_error
from tests.pipelines import FILE, NAMES, TURNS, packed
from tests.stock_pipelines import PROMPTS, assert_same_pictures, drawn_by, noise_of

EVERY = [
    name if name == "flux" else pytest.param(name, marks=pytest.mark.slow) for name in (*NAMES, "zimage")
]


def trained(name, folder, photos, tmp_path, *more):
    """gin/diffusers.gin as it ships, but short, and at a rate that changes the pictures."""
    settings = [*packed(name, folder, photos, tmp_path / "shards"), *TURNS, "LORA=2", "BATCH=1"]
    return cafm.train(FILE, [*settings, "generator/Optimizer.rate=0.3", "Run.ema=0", *more], tmp_path / "run")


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
def test_both_exports_draw_what_cafm_draws(name, tiny, photos, tmp_path, monkeypatch, capsys):
    run = trained(name, tiny(name), photos, tmp_path, "Execution.preview_every=2", "Execution.previews=1")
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
    assert (model.sample(prompt) - ours).abs().max() > 0.5 / 127.5  # five times the tolerance


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flux"])
def test_a_pipeline_that_has_moved_and_an_earlier_export(name, tiny, photos, tmp_path, capsys):
    first = shutil.copytree(tiny(name), tmp_path / "first")
    run = trained(name, first, photos, tmp_path)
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


@pytest.mark.parametrize("name", EVERY)
def test_traced_blocks_give_the_plain_gradients(name, tiny, monkeypatch):
    """The graphs that the compiler would get, with and without recomputation."""
    monkeypatch.setattr(torch, "compile", lambda graph, **_: lambda *tensors: graph(*tensors))
    monkeypatch.setattr(runner, "_PROGRAMS", {})
    assert_plain_gradients(tiny(name), [(False, True), (True, True)])


@pytest.mark.slow
@pytest.mark.skipif(not can_compile("cpu"), reason="needs a C++ compiler")
@pytest.mark.parametrize("name", ["qwen"])
def test_blocks_with_complex_numbers_compile(name, tiny):
    assert_plain_gradients(tiny(name), [(True, True)])


def assert_plain_gradients(folder, ways):
    stored = read_weights(folder)
    shape = (stored.card["shape"][0], 4, 4)
    network = stored.build("network", shape=shape, output="scalar")
    example = NetworkOptions(network).example_condition
    x, w = torch.randn(2, 2, *shape, generator=torch.Generator().manual_seed(0))
    inputs = x, torch.tensor([0.3, 0.8]), example(2) if example else labels([0, 0]), w[None]
    values = {
        key: tensor.clone()
        for key, tensor in randomized(network).state_dict().items()
        if key in stored.tensors
    }
    add_adapters(network, adaptable_layers(network), 2, values)
    attach_base([randomized(network)], lambda key, _: values[key])

    def gradient(*way):
        copied = copy.deepcopy(network)
        if way:
            prepare(copied, *way)
        reverse_mode(copied, *inputs).logits.sum().backward()
        named = sorted((plain_name(key), p) for key, p in copied.named_parameters() if "lora_" in key)
        return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for _, p in named])

    expected = gradient()
    assert max(relative_error(gradient(*way), expected) for way in ways) < 1e-4
