from dataclasses import replace

import numpy as np
import pytest
import torch

import cafm
from cafm.cli import main
from cafm.evaluation import Scores, reports
from cafm.studies.sweep import _require_one_protocol, report
from tests.cli.test_sample_and_evaluate import PARITY
from tests.gaussians import gaussian_model
from tests.helpers import FIXTURES, SHORT


def test_models_that_cannot_share_a_table_are_refused_before_they_reach_the_device():
    models = {("a", 1): gaussian_model(), ("b", 1): gaussian_model(gpu_precision="bf16")}
    _require_one_protocol(models, torch.device("cpu"))
    with pytest.raises(cafm.UsageError, match="precision: float32 against bf16"):
        _require_one_protocol(models, torch.device("cuda"))
    with pytest.raises(cafm.UsageError, match="different shapes"):
        _require_one_protocol({**models, ("c", 1): gaussian_model((3,))}, torch.device("cpu"))


def sweep(folder, context_start):
    model = [PARITY / "jit_generator.safetensors", "--network", f"context_start={context_start}"]
    scoring = ["--reference", folder.parent / "real.npz", "--extractor", "Identity", "--metrics", "fd"]
    options = ["--guidance", 1, "--steps", 1, "--count", 2, "--out", folder]
    return main(list(map(str, ["sweep", *model, *scoring, *options])))


def test_the_same_weights_in_another_network_are_scored_again(tmp_path):
    np.savez(tmp_path / "real.npz", np.zeros((2, 16, 16, 3), np.uint8))
    assert sweep(tmp_path / "out", context_start=0) == 0
    first = (tmp_path / "out" / "guidance.csv").read_text()
    assert sweep(tmp_path / "out", context_start=1) == 0
    assert (tmp_path / "out" / "guidance.csv").read_text() != first


def test_a_table_of_the_users_is_not_replaced(tmp_path, capsys):
    (tmp_path / "guidance.csv").write_text("mine")
    assert sweep(tmp_path, context_start=1) == 2
    assert "not from a sweep" in capsys.readouterr().err
    assert (tmp_path / "guidance.csv").read_text() == "mine"


def test_a_sweep_mends_its_scores_follows_its_reference_and_spares_an_edited_table(tmp_path):
    np.savez(tmp_path / "real.npz", np.zeros((2, 16, 16, 3), np.uint8))
    out = tmp_path / "out"
    assert sweep(out, context_start=1) == 0
    first = (out / "guidance.csv").read_text()
    (scores,) = (out / "scores").iterdir()
    scores.write_text("{")
    (out / ".cafm-sweep.json").unlink()  # as cafm 0.1.0 left its folders
    assert sweep(out, context_start=1) == 0 and (out / "guidance.csv").read_text() == first
    np.savez(tmp_path / "real.npz", np.full((2, 16, 16, 3), 200, np.uint8))
    assert sweep(out, context_start=1) == 0 and (out / "guidance.csv").read_text() != first
    (out / "guidance.csv").write_text(f"{first}my note\n")
    assert sweep(out, context_start=1) == 2 and (out / "guidance.csv").read_text().endswith("my note\n")


def test_names_stay_text_in_the_table_and_the_plot(tmp_path, monkeypatch):
    names, figures, as_png = ["_first", r"$\nonsense$", "=1+1"], [], reports._as_png
    monkeypatch.setattr(reports, "_as_png", lambda figure, dpi: figures.append(figure) or as_png(figure, dpi))
    scores = Scores.load(FIXTURES / "scores-v1.json")
    scores = replace(scores, reference=scores.reference | {"name": names[1]})
    report({(name, 1): scores for name in names}, tmp_path)
    assert [text.get_text() for text in figures[0].legends[0].get_texts()] == names
    rows = (tmp_path / "guidance.csv").read_text().splitlines()
    assert [row.split(",")[0] for row in rows[1:]] == [*names[:2], "'=1+1"]


def test_two_models_of_one_run_are_swept_at_their_own_guidance(tmp_path):
    scored = ["REFERENCE=digits-test", "Evaluation.samples=8", "Evaluation.extractor=@Identity()"]
    settings = [*SHORT, *scored, "Evaluation.every=6", "Sampling.guidance=1.5", "Execution.preview_every=6"]
    run = cafm.train("gin/small/fm.gin", [*settings, "Execution.previews=0"], tmp_path / "fm-seed=1")
    assert not (run / "samples").exists()
    options = ["--reference=digits-test", "--extractor=Identity", "--count=8", f"--out={tmp_path / 'sweep'}"]
    assert main(["sweep", str(run), str(run / "best.safetensors"), *options]) == 0
    rows = (tmp_path / "sweep" / "guidance.csv").read_text().splitlines()[1:]
    assert [row.split(",")[:2] for row in rows] == [["fm-seed=1", "1.5"], ["fm-best-seed=1", "1.5"]]
