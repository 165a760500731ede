"""Scores are known by the content of what they were measured with, and damage never changes them."""

import importlib
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import cafm
from cafm import UsageError
from cafm.cli import main
from cafm.core.contracts.data import DataInfo
from cafm.evaluation import Scores, table
from cafm.evaluation.identity import source_files
from cafm.evaluation.scores import differences
from cafm.parallel.world import World
from cafm.studies.sweep import sweep
from tests.helpers import CPU, FIXTURES
from tests.zimage import save_pipeline

VERSION_1 = FIXTURES / "scores-v1.json"


def save_statistics(path, mean, width, **more):
    np.savez(path, mu=np.full(width, mean), sigma=np.eye(width, dtype=np.float16), **more)
    return str(path)


@pytest.mark.parametrize(
    ("width", "options", "name"), [(2048, [], "fid"), (2048, ["--metrics", "fid"], "fid"), (8, [], "fd")]
)
def test_two_files_of_statistics_need_no_weights(tmp_path, capsys, monkeypatch, width, options, name):
    monkeypatch.setattr(type(cafm.make("Inception")), "network", None)
    images = {"arr_0": np.zeros((2, 8, 8, 3), np.uint8)}
    spatial = {"mu_s": np.zeros(3), "sigma_s": np.eye(3)}
    first = save_statistics(tmp_path / "a.npz", 0.5, width, **images if options else {})
    second = save_statistics(tmp_path / "b.npz", 0, width, **images, **spatial)
    assert main(["evaluate", first, "--reference", second, "--json", *options]) == 0
    assert json.loads(capsys.readouterr().out)["values"] == {name: pytest.approx(width / 4)}


def test_statistics_of_different_widths_are_refused(tmp_path):
    evaluation = cafm.make("Evaluation", reference=save_statistics(tmp_path / "a.npz", 0, 4))
    with pytest.raises(UsageError, match=r"of 8 features, but .* of 4"):
        evaluation.score_data(save_statistics(tmp_path / "b.npz", 0, 8))


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-40] + bytes(40)])
def test_a_damaged_cache_is_computed_again(mixture, tmp_path, damage):
    def score():
        return cafm.make("Evaluation", reference=mixture, reference_rows=50).score_data(mixture)

    expected = score()
    entries = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert {path.suffix for path in entries} == {".txt", ".safetensors"}
    for path in entries:
        assert path.suffix == ".txt" or path.stat().st_mode & 0o077 == 0
        path.write_bytes(damage(path.read_bytes()))
    assert score() == expected


def test_a_users_source_is_known_by_its_samples(mixture):
    class Constant:
        info = DataInfo(shape=(2,), count=8)

        def __init__(self, value):
            self.batches = lambda cursor: (
                TensorDict(x=torch.full((cursor.batch, 2), value), batch_size=[cursor.batch])
                for _ in range(9)
            )

    judges = (
        cafm.make("Evaluation", reference=Constant(value), metrics=[cafm.make("Frechet")])
        for value in (0.0, 0.0, 1.0)
    )
    first, same, other = (judge.score_data(mixture).reference["digest"] for judge in judges)
    assert first == same != other


def test_a_decoder_is_compared_by_its_weights_where_both_scores_have_them():
    def decoded_by(name, weights=None):
        scores = Scores.load(VERSION_1)
        known = {"decoder weights": weights} if weights else {}
        return replace(scores, protocol=scores.protocol | {"decoder": name} | known)

    assert not differences({"a": decoded_by("here", "1"), "b": decoded_by("there", "1")})
    assert not differences({"a": decoded_by("here", "1"), "b": decoded_by("here")})
    for other in (decoded_by("here", "2"), decoded_by("there")):
        with pytest.raises(UsageError, match="differ in decoder"):
            table({"a": decoded_by("here", "1"), "b": other})


@pytest.mark.parametrize("part", ["vae", "text_encoder"])
def test_a_sweep_scores_again_when_a_part_of_the_model_has_changed(tiny_pipeline, tmp_path, part):
    np.savez(tmp_path / "real.npz", np.zeros((2, 16, 16, 3), np.uint8))
    pipeline = shutil.copytree(tiny_pipeline, tmp_path / "pipeline")

    def score():
        model = cafm.load(pipeline).with_size(16, 16).with_sampling(sampler=cafm.make("Euler", steps=1))
        judge = {"extractor": cafm.make("Identity"), "metrics": [cafm.make("Frechet")], "samples": 2}
        evaluation = cafm.make("Evaluation", reference=str(tmp_path / "real.npz"), **judge)
        return sweep({("a", 1): model}, evaluation, tmp_path / "out", World(CPU), CPU)["a", 1]["fd"]

    before = score()
    shutil.copytree(save_pipeline(tmp_path / "other", seed=1) / part, pipeline / part, dirs_exist_ok=True)
    assert score() != before


@pytest.mark.parametrize("wrong", ["text", [1], {"fd": {"a": 1}}])
def test_any_damage_to_stored_scores_is_a_message(tmp_path, wrong):
    scores = json.loads(VERSION_1.read_text())
    for key in ("version", "values", "count", "protocol", "extractor", "reference", "metrics"):
        (tmp_path / "scores.json").write_text(json.dumps(scores | {key: wrong}))
        with pytest.raises(UsageError, match="does not hold cafm's scores"):
            Scores.load(tmp_path / "scores.json")


@pytest.mark.parametrize(
    "command",
    [
        "sample URL --out out",
        "export URL --format sit",
        "table URL",
        "sweep URL --out out --guidance 1 --reference digits",
        "evaluate digits --reference digits --extractor Inception=URL",
        "evaluate digits --reference digits --extractor DINOv2=URL",
        "sample SIT --network heads=2 --out out --decoder URL",
        "sample SIT --network heads=2 --out out --pipeline URL",
    ],
)
def test_a_url_in_place_of_a_file_is_refused_without_its_signature(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FIXTURES / "parity" / "sit_generator.safetensors", "sit.safetensors")
    words = command.replace("URL", "https://me:SECRET@example.invalid/a.pt?sig=SECRET").replace(
        "SIT", "sit.safetensors"
    )
    assert main(words.split()) == 2
    assert capsys.readouterr().err.endswith(
        "https://example.invalid/a.pt is a URL. Download it, and give its path.\n"
    )


def test_a_components_code_includes_imported_constants_and_subpackages(tmp_path, monkeypatch):
    files = {
        "own_main.py": "import torch\nfrom own_numbers import K\nfrom own_lib.sub import util\nclass Own: ...",
        "own_numbers.py": "K = 1",
        "own_unused.py": "",
        "own_lib/sub/__init__.py": "",
        "own_lib/sub/util.py": "from ..base import J",
        "own_lib/base.py": "J = 2",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    found = source_files(importlib.import_module("own_main").Own)
    assert found == {tmp_path / name for name in files if name != "own_unused.py"}
