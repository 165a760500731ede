import json
from unittest.mock import Mock

import pytest
import torch

from cafm import UsageError
from cafm.cli import main
from cafm.cli.bench import step
from cafm.cli.bench.trainer import BenchTrainer, architecture, configuration

SMALL = ["SiT.depth=1", "Shards.size=64", "Execution.compile=False"]


def test_the_step_benchmark_reports_both_paths_and_their_ratio(capsys):
    small = [f"--set={setting}" for setting in SMALL]
    assert main(["bench", "step", "--model=SiT-S/4", "--batch=2", "--rounds=1", "--json", *small]) == 0
    result = json.loads(capsys.readouterr().out)
    ours, baseline = result["paths"]["default"], result["paths"]["baseline, eager"]
    assert ours["images_per_second"] == pytest.approx(
        34 / (16 * ours["d_step_seconds"] + ours["g_step_seconds"])
    )
    assert result["speedup"] == ours["images_per_second"] / baseline["images_per_second"]
    assert 0 < ours["peak_memory_bytes"] < baseline["peak_memory_bytes"]


def test_models_are_named_as_in_the_paper_or_as_in_file_names():
    assert architecture("JiT-H/16") == architecture("jit_h16") == ("JiT", "H", 16)
    with pytest.raises(UsageError, match="no model DiT"):
        architecture("DiT")


@pytest.mark.parametrize(("precision", "equal"), [("float32", True), ("bf16", False)])
def test_products_count_as_equal_only_in_the_baselines_precision(precision, equal, monkeypatch):
    monkeypatch.setattr(step, "matrix_rate", lambda *_: 1.0)
    result = step.run("MLP", 2, precision, rounds=1, overrides=["MLP.width=8"])
    assert ("speedup_at_equal_products" in result) == equal


def test_each_player_is_stepped_under_any_schedule():
    candidate = BenchTrainer(configuration("MLP", "MLP.width=8", "Alternating.ratio=2"), 2, {})
    candidate.step("generator")
    updates = {name: int(player.counts[0]) for name, player in candidate.trainer.players.items()}
    assert updates == {"generator": 1, "discriminator": 0}


def test_a_later_trainer_takes_every_tensor_from_the_pool():
    pool = {}
    first, second = (
        BenchTrainer(configuration("SiT-S/4", *SMALL, *extra), 2, pool)
        for extra in ([], ["Execution.recompute=True"])
    )
    ours, theirs = first.trainer.state(), second.trainer.state()
    assert all(ours[name].is_set_to(theirs[name]) for name in ours if "/weights/" in name)
    torch.testing.assert_close(second.gradient("discriminator"), first.gradient("discriminator"))


def test_too_large_a_batch_gets_a_message(monkeypatch, capsys):
    monkeypatch.setattr(step, "run", Mock(side_effect=torch.OutOfMemoryError))
    assert main(["bench", "step"]) == 2
    assert "smaller --batch, or leave the baseline out with --alone" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["gin/auto.gin", "gin/small/jit/cafm.gin"])
def test_another_recipe_is_timed_on_the_named_model(file, monkeypatch, capsys):
    steps, original = [], BenchTrainer.step
    monkeypatch.setattr(
        BenchTrainer, "step", lambda self, player: (steps.append((self, player)), original(self, player))
    )
    small = [f"--set={setting}" for setting in SMALL]
    assert main(["bench", "step", f"--gin={file}", "--model=SiT-S/4", "--rounds=1", "--json", *small]) == 0
    result, ours = json.loads(capsys.readouterr().out), steps[0][0]
    networks = [type(player.model.network).__name__ for player in ours.trainer.players.values()]
    assert networks == ["SiT", "Pyramid" if "auto" in file else "ConvNet"] and ours.batch.x.shape == (
        2,
        4,
        8,
        8,
    )
    assert steps.count((ours, "discriminator")) > 32 and result["recipe"] == file and result["speedup"] > 0
