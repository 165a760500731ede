import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cafm
from cafm.evaluation import Scores, table
from tests.gaussians import gaussian_model


def evaluation(reference, **settings):
    return cafm.make("Evaluation", **{"reference": reference, "samples": 600, **settings})


def test_an_exact_model_scores_like_real_data_and_a_shifted_one_by_its_shift(mixture):
    model, judge = gaussian_model(), evaluation(mixture, samples=3000, reference_rows=1000)
    exact = judge.score(model)
    assert exact["fd"] < 0.005
    assert min(exact["precision"], exact["recall"]) > 0.95  # so the 1,000 rows come from all three classes
    assert (exact.count, exact.extractor["name"], exact.reference["count"]) == (3000, "Identity", 3000)
    model.generator.network.means.data += 1
    shifted = judge.score(model)
    assert shifted["fd"] == pytest.approx(2, abs=0.1)
    assert judge.as_loss(exact) < judge.as_loss(shifted)
    assert evaluation(mixture, best="recall").as_loss(exact) == -exact["recall"]
    with pytest.raises(cafm.UsageError, match="Did you mean recall"):
        evaluation(mixture, best="recal").as_loss(exact)


def test_scores_do_not_depend_on_the_batch(mixture):
    whole, split = (evaluation(mixture, batch=batch).score(gaussian_model()) for batch in (600, 77))
    assert split.values == pytest.approx(whole.values, rel=1e-9)


def test_accuracy_follows_the_condition(mixture):
    judge, model = evaluation(mixture, extractor=cafm.make("Classifier", steps=150)), gaussian_model()
    best_possible = 1 - 2 / 3 * math.erfc(1)  # neighbouring means lie 2·√2 deviations apart
    assert judge.score(model)["accuracy"] == pytest.approx(best_possible, abs=0.04)
    model.generator.network.means.data[:3] = torch.tensor([1.0, 2, 0])
    assert judge.score(model)["accuracy"] < 0.12
    assert "accuracy" not in judge.score(gaussian_model(classes=0)).values


@pytest.mark.parametrize(
    ("names", "folders", "expected"),
    [
        ("red green blue", "red green blue", 1),  # the reference numbers them blue, green, red
        ("red green", "red green blue", 1),
        ("0 1 2", "a b c", 1),
        ("red green blue", "red green black", None),
        ("0 1 2", "1 2 3", None),
    ],
)
def test_accuracy_matches_classes_by_name(tmp_path, names, folders, expected):
    for number, name in enumerate(folders.split()):
        (tmp_path / "real" / name).mkdir(parents=True)
        for i in range(4):
            Image.new("L", (4, 4), min(127 + 64 * number, 250) + i).save(
                tmp_path / "real" / name / f"{i}.png"
            )
    model = gaussian_model((1, 4, 4), len(names.split()), spacing=0.5, noise_scale=0.01)
    model.conditioner.class_names = names.split()
    judge = evaluation(str(tmp_path / "real"), samples=6, extractor=cafm.make("Classifier", steps=100))
    assert judge.score(model).values.get("accuracy") == expected


def test_a_diverged_model_ranks_last_and_is_stored_as_null(mixture, tmp_path):
    model, judge = gaussian_model(), evaluation(mixture)
    model.generator.network.means.data[1] = torch.inf
    judge.score(model).save(tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["values"]["fd"] is None
    assert judge.as_loss(Scores.load(tmp_path / "scores.json")) == math.inf


class Counting:
    digest = "counting"

    def __init__(self):
        self.seen = 0

    def __call__(self, samples):
        self.seen += len(samples)
        return {"vectors": samples}


def test_the_reference_is_cached_by_content(mixture, tmp_path):
    def extracted(reference):
        cafm.evaluation.Evaluation(str(reference), extractor=(extractor := Counting())).prepare(
            gaussian_model()
        )
        return extractor.seen - 1  # one blank sample shows what the extractor gives

    copy = shutil.copy(mixture, tmp_path / "copy.npz")
    assert [extracted(mixture), extracted(mixture), extracted(copy)] == [3000, 0, 0]
    np.savez(copy, np.load(mixture)["arr_0"] + 1, np.load(mixture)["arr_1"])
    assert extracted(copy) == 3000
    for entry in (tmp_path / "cache").rglob("*.safetensors"):
        entry.write_bytes(entry.read_bytes()[:100])
    assert extracted(mixture) == 3000


def test_stored_statistics_outrank_the_images_beside_them(mixture, tmp_path):
    rows = np.load(mixture)["arr_0"]
    statistics = {"mu": rows.mean(0) + 3, "sigma": np.cov(rows.T)}
    np.savez(adm := str(tmp_path / "adm.npz"), rows, **statistics)
    np.savez(jit := str(tmp_path / "jit.npz"), **statistics)
    assert evaluation(adm).score_data(mixture).values == pytest.approx(
        {"fd": 18, "precision": 1, "recall": 1}
    )
    assert evaluation(jit).score_data(mixture).values == pytest.approx({"fd": 18})
    assert evaluation(mixture).score_data(jit).values == pytest.approx({"fd": 18})


def test_what_cannot_be_scored_is_refused_before_any_sampling(mixture, tmp_path):
    np.savez(jit := str(tmp_path / "jit.npz"), mu=np.zeros(2), sigma=np.eye(2))
    cases = {
        "vectors of the reference": (evaluation(jit, metrics=[cafm.make("KernelDistance")]), (2,)),
        "logits of the samples": (evaluation(mixture, metrics=[cafm.make("InceptionScore")]), (2,)),
        "statistics of 2 features": (evaluation(jit), (5,)),
        "has only statistics": (evaluation(jit, extractor=cafm.make("Classifier")), (2,)),
        r"the shape \(5,\)": (evaluation(mixture), (5,)),
        "8-bit grey or RGB": (evaluation(mixture, extractor=cafm.make("Inception")), (2,)),
        "more than 8,192": (evaluation(jit, extractor=cafm.make("Identity")), (3, 64, 64)),
        "a reference of their size": (evaluation("digits"), (1, 28, 28)),
        "Set Evaluation.reference": (evaluation(None), (2,)),
    }
    for message, (judge, shape) in cases.items():
        model = gaussian_model(shape)
        with pytest.raises(cafm.UsageError, match=message):
            judge.score(model)
        assert not model.generator.network.calls


def test_inceptions_statistics_are_not_given_to_another_extractor_of_its_width(tmp_path):
    np.savez(tmp_path / "jit.npz", mu=np.zeros(2048), sigma=np.eye(2048, dtype=np.float16))
    with pytest.raises(cafm.UsageError, match="not Identity's"):
        evaluation(str(tmp_path / "jit.npz")).score(gaussian_model((2048,)))


def test_mismatched_scores_never_share_a_table(mixture, tmp_path):
    model, judge = gaussian_model(sampler=cafm.make("Euler", steps=3)), evaluation(mixture, samples=50)
    base = judge.score(model)
    np.savez(other := str(tmp_path / "other.npz"), np.load(mixture)["arr_0"][::2])
    mismatched = {
        "samples": evaluation(mixture, samples=51).score(model),
        "reference": evaluation(other, samples=50).score(model),
        "extractor": evaluation(mixture, samples=50, extractor=cafm.make("Classifier", steps=1)).score(model),
        "metric precision": evaluation(
            mixture, samples=50, metrics=[cafm.make("PrecisionRecall", neighbours=5)]
        ).score(model),
        "sampler": judge.score(gaussian_model(sampler=cafm.make("Euler", steps=4))),
        "guidance": judge.score(model.with_sampling(guidance=2)),
        "protocol": replace(base, protocol=None),
    }
    for key, scores in mismatched.items():
        with pytest.raises(cafm.UsageError, match=f"a and b .* differ in {key}"):
            table({"a": base, "b": scores})
    base.save(tmp_path / "scores.json")
    rows = {
        "a": Scores.load(tmp_path / "scores.json"),
        "seed": evaluation(mixture, samples=50, seed=1).score(model),
    }
    lines = table(
        {**rows, "b": mismatched["guidance"], "real": judge.score_data(other)}, ["guidance"]
    ).splitlines()
    assert lines[0].split() == ["guidance", "samples", "fd", "precision", "recall"]
    assert lines[3].split()[:3] == ["b", "2.0", "50"]
    assert lines[4].split()[:2] == ["real", "1500"]


def test_stored_scores_of_version_1_open(tmp_path):
    scores = Scores.load(Path(__file__).parents[1] / "fixtures" / "scores-v1.json")
    assert (
        scores.summary()
        == "100 samples; Euler(steps=2, shift=1); guidance 1; Identity features against digits"
    )
    assert scores.as_loss("recall") == -scores["recall"]
    (tmp_path / "scores.json").write_text("[]")
    with pytest.raises(cafm.UsageError, match="does not hold"):
        Scores.load(tmp_path / "scores.json")
