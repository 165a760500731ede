import json
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from cafm.cli import main
from cafm.cli.bench import accuracy, sample, step, suite

MLP = {"model": "MLP", "batch": 4}


def run(items, folder, monkeypatch):
    monkeypatch.setattr(suite, "plan", lambda device: items)
    status = main(["bench", f"--out={folder / 'bench.json'}"])
    return status, json.loads((folder / "bench.json").read_text())["results"]


def test_each_result_is_written_and_a_wrong_gradient_ends_the_suite(tmp_path, monkeypatch):
    items = [("accuracy", MLP), ("loop", {**MLP, "steps": 5})]
    status, results = run(items, tmp_path, monkeypatch)
    first, second = (entry["result"] for entry in results)
    assert status == 0
    assert first["errors"]["default"]["discriminator"] < 1e-5 < first["errors"]["bf16"]["discriminator"]
    assert second["loop_seconds"] > second["bare_seconds"] > 0

    monkeypatch.setitem(accuracy.TOLERANCE, "bf16", 1e-9)
    status, results = run(items, tmp_path, monkeypatch)
    assert (status, len(results)) == (2, 1)


def test_a_failure_costs_only_its_own_result(tmp_path, monkeypatch):
    monkeypatch.setattr(step, "run", Mock(side_effect=RuntimeError("no such kernel")))
    monkeypatch.setattr(sample, "run", Mock(side_effect=torch.OutOfMemoryError))
    items = [("step", {}), ("sample", {}), ("loop", {**MLP, "steps": 1})]
    status, (failed, skipped, last) = run(items, tmp_path, monkeypatch)
    assert status == 2
    assert (failed["failed"], skipped["skipped"]) == ("RuntimeError: no such kernel", "out of memory")
    assert last["result"]["bare_seconds"] > 0


@pytest.mark.parametrize(("device", "memory"), [("cpu", 0), ("cuda", 24), ("cuda", 79)])
def test_gradients_are_checked_before_steps_are_timed_and_triton_comes_last(device, memory, monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=memory * 2**30)
    )
    checked, uses_triton = set(), []
    for name, arguments in suite.plan(torch.device(device)):
        triton = arguments.get("triton") or "Execution.attention=triton" in arguments.get("overrides", ())
        uses_triton.append(triton)
        if name == "accuracy":
            checked.add((arguments["model"], triton))
        elif name == "step":
            assert (arguments["model"], triton) in checked
    assert uses_triton == sorted(uses_triton) and any(uses_triton) == (device == "cuda")


@pytest.mark.parametrize("content", ["my notes", "[]", '{"results": []}'])
def test_the_suite_replaces_only_its_own_results(tmp_path, monkeypatch, content):
    monkeypatch.setattr(suite, "plan", lambda _: [("step", {})])
    monkeypatch.setattr(suite, "_attempt", lambda *_: {"skipped": "for this test"})
    command = ["bench", f"--out={tmp_path / 'bench.json'}"]
    assert main(command) == main(command) == 0
    (tmp_path / "bench.json").write_text(content)
    assert main(command) == 2 and (tmp_path / "bench.json").read_text() == content
