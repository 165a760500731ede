import json

import pytest

from cafm import UsageError
from cafm.bench import accuracy, suite
from cafm.bench.contestant import recipe
from cafm.cli import main
from tests.helpers import CPU


def test_the_step_benchmark_reports_both_paths_and_their_ratio(capsys):
    small = ["--set=SiT.depth=1", "--set=Shards.size=64", "--set=Execution.compile=False"]
    assert main(["bench", "step", "--model=SiT-S/4", "--batch=2", "--rounds=1", "--json", *small]) == 0
    result = json.loads(capsys.readouterr().out)
    ours, baseline = result["paths"]["default"], result["paths"]["baseline, eager"]
    assert ours["images_per_second"] == pytest.approx(
        34 / (16 * ours["d_step_seconds"] + ours["g_step_seconds"])
    )
    assert result["speedup"] == ours["images_per_second"] / baseline["images_per_second"]
    assert 0 < ours["peak_memory_bytes"] < baseline["peak_memory_bytes"]


def test_models_are_named_as_in_the_paper_or_as_in_file_names():
    assert recipe("JiT-H/16") == recipe("jit_h16")
    with pytest.raises(UsageError, match="no model DiT"):
        recipe("DiT")


def test_the_suite_checks_correctness_first_and_writes_each_result(tmp_path, monkeypatch):
    assert suite.plan(CPU)[0][0] == "accuracy"
    mlp = {"model": "MLP", "batch": 4}
    monkeypatch.setattr(suite, "plan", lambda device: [("accuracy", mlp), ("loop", {**mlp, "steps": 5})])
    assert main(["bench", f"--out={tmp_path / 'bench.json'}"]) == 0
    first, second = (
        entry["result"] for entry in json.loads((tmp_path / "bench.json").read_text())["results"]
    )
    assert first["errors"]["default"]["discriminator"] < 1e-5 < first["errors"]["bf16"]["discriminator"]
    assert second["loop_seconds"] > second["bare_seconds"] > 0

    monkeypatch.setitem(accuracy.TOLERANCE, "bf16", 1e-9)
    assert main(["bench", f"--out={tmp_path / 'bench.json'}"]) == 2
    assert len(json.loads((tmp_path / "bench.json").read_text())["results"]) == 1
