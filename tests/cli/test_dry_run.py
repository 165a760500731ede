import re
import sys

import numpy as np
import pytest

from cafm.cli import main
from cafm.cli.bench.measure import extra_bytes
from cafm.core.contracts.data import Cursor
from cafm.training.memory import estimate
from tests.helpers import CPU, FIXTURES, ON_DIGITS, experiment_for, trainer_for

SIT = ["gin/small/cafm.gin", *ON_DIGITS["SiT"], "SiT.width=32", "SiT.patch=2", "BATCH=16"]


def test_check_reports_a_run_and_a_study(capsys):
    assert (
        main(["check", "--gin=gin/sit_xl2.gin", "--set=SiT.depth=1", "--set=PARALLEL=fsdp", "--ranks=8"]) == 0
    )
    assert re.search(
        r"(?s)2,352 updates.*about [\d.]+ GiB.*host memory.*disk: up to.*Still to be set: DATA, INIT",
        capsys.readouterr().out,
    )
    assert main(["check", "--gin=gin/quickstart.gin"]) == 0
    assert re.search(
        r"(?s)cafm \(from fm\).*read a batch of \(64, 1, 14, 14\).*3 runs", capsys.readouterr().out
    )


def test_check_reads_the_starting_weights(capsys):
    assert (
        main(["check", "--gin=gin/small/cafm.gin", f"--set=INIT={FIXTURES / 'run_v1'}", "--set=DATA=digits"])
        == 2
    )
    assert "samples shaped (1,)" in capsys.readouterr().err


def test_the_estimate_is_near_the_memory_that_a_step_takes():
    trainer = trainer_for(*SIT)
    fields = next(trainer.data.source.batches(Cursor(0, 16)))
    step = extra_bytes(lambda: trainer.step(0, trainer.micro_batches(0, fields)), CPU)
    measured = step + sum(tensor.nbytes for tensor in trainer.state().values())
    assert sum(estimate(experiment_for(*SIT), ranks=1)) == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(
    ("overrides", "blocked", "message"),
    [
        (["REFERENCE=other.npz"], None, "other.npz have (1, 8, 8)"),
        (["REFERENCE=unlabelled.npz"], None, "unlabelled.npz has none"),
        (["REFERENCE=digits", "Evaluation.extractor=@DINOv2()"], "transformers", "`evaluation` extra"),
        (["Shards.channels=3", "DATA=pictures", "Data.codec=@VAE()"], "diffusers", "`latents` extra"),
    ],
)
def test_what_would_stop_a_run_stops_its_rehearsal(
    overrides, blocked, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    for name, size in (("other", 8), ("unlabelled", 14)):
        np.savez(name, np.zeros((4, size, size, 1), "uint8"))
    assert main(["pack", "other.npz", "pictures", "--workers=1"]) == 0
    if blocked:
        monkeypatch.setitem(sys.modules, blocked, None)
    assert main(["check", "--gin=gin/small/fm.gin", *(f"--set={text}" for text in overrides)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", ["check", "train"])
def test_a_missing_decoder_stops_a_run_before_its_first_step(
    command, tiny_vae, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    settings = ["Data.codec=@VAE()", f"VAE.model={tiny_vae}", f"Sampling.decoder={tmp_path}/absent"]
    assert main([command, "--gin=gin/small/fm.gin", *(f"--set={text}" for text in settings)]) == 2
    assert "previews need this decoder" in capsys.readouterr().err
    assert not list(tmp_path.rglob("metrics.jsonl"))
