"""The shipped example of a model that takes a field, from its data to samples and scores."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

import cafm
from cafm.cli import main
from tests.data.helpers import everything, pack
from tests.helpers import ROOT

EXAMPLE = ROOT / "examples" / "super_resolution.gin"
SHORTER = [
    "fm/STEPS=300",
    "cafm/STEPS=19",
    "cafm/WARMUP=2",
    "BATCH=32",
    "Upscaler.width=64",
    "Upscaler.depth=1",
]
SCORES = ["Evaluation.samples=50", "Classifier.steps=2", "Heun.steps=3", "Execution.previews=4"]


def run(*words):
    return main(list(map(str, words)))


def train(folder, *settings):
    data = [f"DATA={folder}/pairs", f"REFERENCE={folder}/digits-test.npz"]
    return run(
        "train", f"--gin={EXAMPLE}", f"--out={folder}/runs", *(f"--set={s}" for s in [*data, *settings])
    )


def write_data(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.syspath_prepend(EXAMPLE.parent)
        example = __import__("super_resolution")
        for name in ("digits", "digits-test"):
            example.write_pairs(name)
    assert pack(folder / "digits.npz", folder / "pairs", "--fields", "small:image") == 0
    return folder


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = write_data(tmp_path_factory.mktemp("super_resolution"))
    assert train(folder, *SHORTER, *SCORES) == 0
    return folder


def mismatch(samples, small):
    """How far the samples, once reduced, are from the small images, in levels of 255."""
    return (functional.avg_pool2d((samples + 1) * 127.5, 2) - small).abs().mean()


def test_samples_follow_their_small_images(study):
    model, batch = cafm.load(study / "runs/cafm"), everything(study / "pairs", fields=["small"])[:64]
    samples = model.sample(fields=batch)
    assert mismatch(samples, batch["small"]) < 0.6 * mismatch(samples, batch["small"].roll(1, 0))
    one_by_one = [{"small": Image.fromarray(small[0].numpy())} for small in batch["small"][:3]]
    assert torch.allclose(model.sample(one_by_one), samples[:3], atol=1e-4)
    assert not torch.allclose(model.with_sampling(guidance=2).sample(one_by_one), samples[:3], atol=1e-2)
    assert list((study / "runs/cafm/samples").glob("step-*.png")) and (study / "runs/results.csv").exists()
    cafm.check(model.conditioner)


def test_the_command_takes_fields_from_files_arrays_and_data(study, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    stored = np.load(study / "digits-test.npz")
    np.savez("three.npz", images=stored["images"][:3], small=stored["small"][:3])
    np.save("small.npy", stored["small"][:3, 0])
    Path("folder").mkdir()
    for n in range(3):
        Image.fromarray(stored["small"][n, 0]).save(f"folder/{n}.png")
    sample, drawn = ["sample", study / "runs/cafm", "--format=npz"], []
    for n, option in enumerate(["--field=small=folder", "--field=small=small.npy", "--conditions=three.npz"]):
        assert run(*sample, option, f"--out={n}") == 0
        drawn.append(np.load(f"{n}/samples.npz")["arr_0"])
    assert len(drawn[0]) == 3 and all(np.array_equal(drawn[0], other) for other in drawn)
    Image.new("L", (7, 7)).save("folder/0.png")
    Image.new("L", (8, 7)).save("wide.png")
    for options, message in [
        (["--field=small=folder", "--out=0"], "differ in"),
        (["--out=none"], "needs fields: small"),
        (["--field=smal=folder", "--out=none"], "Did you mean small?"),
        (["--field=small=wide.png", "--out=none"], "wide.png cannot be used: it has the shape (1, 7, 8)"),
        (["--conditions=digits", "--out=none"], "its field small is unusable: it is missing"),
    ]:
        assert run(*sample, *options) == 2 and message in capsys.readouterr().err


def test_scores_take_the_fields_from_the_reference_or_from_other_data(study, capsys):
    evaluate = ["evaluate", study / "runs/cafm", "--count=50", "--extractor=Classifier(steps=2)", "--json"]
    assert run(*evaluate, "--reference", study / "digits-test.npz") == 0
    stored = json.loads((study / "runs/cafm/scores.json").read_text())
    assert json.loads(capsys.readouterr().out)["values"] == pytest.approx(stored["values"])
    assert run(*evaluate, "--reference=digits-test") == 2 and "--conditions" in capsys.readouterr().err
    assert run(*evaluate, "--reference=digits-test", "--conditions", study / "pairs") == 0
    assert json.loads(capsys.readouterr().out)["protocol"]["labels"] != stored["protocol"]["labels"]


def test_wrong_fields_in_python_get_a_message(study):
    model, small = cafm.load(study / "runs/fm"), torch.zeros(2, 1, 7, 7, dtype=torch.uint8)
    for arguments, message in [
        ({"condition": [{}]}, "needs the field small"),
        ({"fields": {"small": small.float()}}, "holds float32, not uint8"),
        ({"condition": [{"small": small[0], "mask": 1}]}, "no field mask"),
        ({"condition": [None] * 3, "fields": {"small": small}}, "3 conditions"),
    ]:
        with pytest.raises(cafm.UsageError, match=message):
            model.sample(**arguments)


@pytest.mark.slow
def test_the_example_learns_with_the_settings_that_it_ships_with(tmp_path):
    assert train(write_data(tmp_path)) == 0
    small = torch.from_numpy(np.load(tmp_path / "digits-test.npz")["small"][:200])
    for name in ("fm", "cafm"):
        assert mismatch(cafm.load(tmp_path / "runs" / name).sample(fields={"small": small}), small) < 5
