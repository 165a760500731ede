import argparse
import json
import logging
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import cafm
from cafm import UsageError
from cafm.cli import main
from cafm.core.contracts.family import Checkpoint
from cafm.core.generator import interpolate
from cafm.core.registry import spec_of
from cafm.core.state_dicts import tensors_of
from cafm.models.families import interpret
from tests.helpers import (
    FIXTURES,
    ON_DIGITS,
    SHORT,
    SHORT_CAFM,
    experiment_for,
    final_state,
    labels,
    parity,
    relative_error,
    trainer_for,
)

UNKNOWABLE = {"SiT": {"heads": 2}, "JiT": {"context_start": 1}}


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def zeros(tensors):
    return {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}


LAYOUTS = {
    "bare": lambda t: t,
    "wrapped": lambda t: prefixed("module._orig_mod.", t),
    "SiT's trainer": lambda t: {"model": zeros(t), "ema": t, "opt": {}, "args": argparse.Namespace(seed=0)},
    "JiT's trainer": lambda t: {
        **{entry: prefixed("net.", zeros(t)) for entry in ("model", "model_ema2")},
        **{"model_ema1": prefixed("net.", t), "optimizer": {}, "epoch": 3, "args": argparse.Namespace()},
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", UNKNOWABLE)
def test_public_layouts_give_the_published_velocity(tmp_path, name, layout):
    torch.save(LAYOUTS[layout](parity(name, "generator")), tmp_path / "weights.pt")
    model, expected = cafm.load(tmp_path / "weights.pt", **UNKNOWABLE[name]), parity(name, "expected")
    x_t, _ = interpolate(cafm.make("Linear"), expected["data"], expected["noise"], expected["t"])
    assert relative_error(model.velocity(x_t, expected["t"], expected["label"]), expected["velocity"]) < 1e-4
    assert model.sampling.protocol == name.lower()


@pytest.mark.parametrize(
    ("name", "size", "patch"), [("SiT", "S", 8), ("SiT", "XL", 2), ("JiT", "L", 32), ("JiT", "H", 16)]
)
def test_a_standard_size_is_inferred_from_the_shapes(name, size, patch):
    with torch.device("meta"):
        tensors = cafm.make(name, shape=(4, 64, 64), classes=7, size=size, patch=patch).state_dict()
    found = interpret(Checkpoint(Path("file"), tensors)).card["network"]
    assert found["component"] == name
    assert {"size": size, "patch": patch, "shape": [4, 64, 64], "classes": 7}.items() <= found[
        "arguments"
    ].items()


def test_what_shapes_cannot_tell_is_asked_for():
    with pytest.raises(UsageError, match=r"SiT\.heads must be given.*--network heads=N"):
        cafm.load(FIXTURES / "parity" / "sit_generator.safetensors")
    with pytest.raises(UsageError, match="holds a discriminator"):
        cafm.load(FIXTURES / "parity" / "jit_discriminator.safetensors")


def test_loading_is_strict(tmp_path):
    tensors = parity("SiT", "generator")
    tensors["extra"] = tensors.pop("blocks.1.mlp.fc1.bias")
    save_file(tensors, tmp_path / "weights.safetensors")
    with pytest.raises(UsageError, match=r"missing: blocks.1.mlp.fc1.bias\n  unexpected: extra"):
        cafm.load(tmp_path / "weights.safetensors", heads=2)


def test_pickled_code_is_refused_and_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": parity("SiT", "generator"), "args": Payload()}, tmp_path / "weights.pt")
    with pytest.raises(UsageError, match="could run code"):
        cafm.load(tmp_path / "weights.pt", heads=2)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["cut.pt", "cut.safetensors"])
@pytest.mark.parametrize("keep", [0, 3, 5000])
def test_a_cut_file_is_named(tmp_path, name, keep):
    (torch.save if name.endswith(".pt") else save_file)(parity("SiT", "generator"), tmp_path / name)
    os.truncate(tmp_path / name, keep)
    with pytest.raises(UsageError, match=f"{name} is damaged"):
        cafm.load(tmp_path / name)


def packed(folder, names):
    """Shards of 16 px colour images, with two for each class name."""
    for index, name in enumerate(names * 2):
        (folder / "images" / name).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(index).integers(256, size=(16, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / "images" / name / f"{index}.png")
    assert main(["pack", str(folder / "images"), str(folder / "shards"), "--size", "16"]) == 0
    logging.getLogger("cafm").propagate = True
    return [f"DATA={folder / 'shards'}", "Shards.size=16", f"Shards.classes={len(names)}", "Shards.workers=0"]


def test_the_papers_jit_file_post_trains_a_public_checkpoint(tmp_path):
    start = parity("JiT", "generator")
    torch.save(LAYOUTS["JiT's trainer"](start), tmp_path / "checkpoint-last.pth")
    overrides = [
        *packed(tmp_path, list("abcde")),
        f"INIT={tmp_path}/checkpoint-last.pth",
        "JiT.context_start=1",
    ]
    trainer = trainer_for("gin/jit_h16.gin", *overrides)
    generator, discriminator = (tensors_of(player.model.network) for player in trainer.players.values())
    assert all(tensor.equal(start[name]) for name, tensor in generator.items())
    assert [name for name, t in discriminator.items() if not t.equal(start.get(name, t + 1))] == [
        "proj_out.1.weight",
        "proj_out.1.bias",
    ]
    assert discriminator["proj_out.1.weight"].all()

    state = final_state(cafm.train("gin/jit_h16.gin", [*overrides, *SHORT_CAFM], tmp_path / "run"))
    assert (state["generator/updates"][0], state["discriminator/updates"][0]) == (3, 9)
    assert spec_of(cafm.load(tmp_path / "run").generator.network).arguments["width"] == 32

    authors = FIXTURES / "parity" / "jit_discriminator.safetensors"
    trainer = trainer_for("gin/jit_h16.gin", *overrides, f"Run.discriminator_init={authors}")
    loaded = tensors_of(trainer.players["discriminator"].model.network)
    assert all(loaded[name].equal(tensor) for name, tensor in parity("JiT", "discriminator").items())
    with pytest.raises(UsageError, match="holds a generator"):
        trainer_for("gin/jit_h16.gin", *overrides, f"Run.discriminator_init={tmp_path}/checkpoint-last.pth")


def test_other_classes_keep_the_null_row_and_rows_of_the_same_name(tmp_path, caplog):
    start = cafm.train(
        "gin/small/fm.gin", [*SHORT, *packed(tmp_path / "a", ["cat", "dog"])], tmp_path / "run"
    )
    cat, dog, null = cafm.load(start).generator.network.label_embedding.weight
    caplog.set_level(logging.INFO, "cafm")
    for index, (names, rows) in enumerate(
        [(["ant", "cat", "dog"], [null, cat, dog]), (["dog", "eel"], [dog, null])]
    ):
        trainer = trainer_for("gin/small/cafm.gin", f"INIT={start}", *packed(tmp_path / str(index), names))
        for player in trainer.players.values():
            assert player.model.network.label_embedding.weight.equal(torch.stack([*rows, null]))
    assert "1 keep their embedding" in caplog.text and "Fresh: readout_layer.weight" in caplog.text


@pytest.fixture(scope="module")
def sit_run(tmp_path_factory):
    return cafm.train("gin/small/fm.gin", [*SHORT, *ON_DIGITS["SiT"]], tmp_path_factory.mktemp("sit"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "Add --set Run.network=@SiT"),
        (["Run.network=@SiT", "SiT.depth=3"], "SiT.depth is 3, but the weights in .* need 2"),
        (["Run.network=@SiT", "SiT.prediction=data"], "need 'velocity'"),
        (["Run.network=@SiT", "Data.source=@Ring()"], r"shaped \(1, 14, 14\)"),
        (["Run.network=@SiT", "Sampling.noise_scale=2"], "noise_scale = 1"),
        (["Run.network=@SiT", "Run.interpolant=@GVP()"], "trained on the interpolant Linear"),
    ],
)
def test_weights_of_another_model_are_refused(sit_run, overrides, message):
    with pytest.raises(UsageError, match=message):
        trainer_for("gin/small/cafm.gin", f"INIT={sit_run}", *overrides)


def test_a_discriminator_may_have_a_size_of_its_own(sit_run):
    experiment = experiment_for(
        "gin/small/cafm.gin", f"INIT={sit_run}", "Run.network=@SiT", "discriminator/SiT.size=S"
    )
    assert [len(network.blocks) for _, network in experiment.networks] == [2, 12]


def test_afm_starts_as_the_flow_model_that_it_is_given(sit_run):
    generator = (
        trainer_for("gin/small/afm.gin", f"INIT={sit_run}", "Run.network=@SiT").players["generator"].model
    )
    x, t = torch.randn(2, 1, 14, 14, generator=torch.Generator().manual_seed(0)), torch.tensor([0.5, 1.0])
    torch.testing.assert_close(
        generator(x, t, labels([1, 2]), t / 2), cafm.load(sit_run).velocity(x, t, [1, 2])
    )


def test_a_file_from_a_newer_version_is_refused(tmp_path):
    save_file({"x": torch.zeros(1)}, tmp_path / "model.safetensors", {"cafm": json.dumps({"format": 3})})
    with pytest.raises(UsageError, match="newer cafm"):
        cafm.load(tmp_path)
