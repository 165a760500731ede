"""A run's folder: what it holds, and how it is resumed, extended and protected."""

import errno
import json
import logging
import os
import shutil
import signal

import pytest
import torch
from filelock import FileLock
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cafm
from cafm import UsageError
from cafm.cli import main
from cafm.config.config import Config
from cafm.config.differences import differences
from cafm.training import checkpoints
from cafm.training.logs import read_metrics
from cafm.training.trainer import Trainer
from cafm.utils.errors import Diverged, Interrupted
from tests.helpers import FIXTURES, SHORT, SHORT_CAFM, assert_identical, experiment_for, final_state

CAFM = "gin/small/cafm.gin"
RUN = [*SHORT_CAFM, "MLP.width=8", "CHECKPOINT_EVERY=4"]


def train(folder, *overrides):
    return cafm.train(CAFM, [*RUN, *overrides], folder)


def logged(folder):
    rows = read_metrics(folder / "metrics.jsonl")
    return [{name: value for name, value in row.items() if name != "images_per_second"} for row in rows]


def at_step(monkeypatch, number, action):
    original = Trainer.step

    def step(self, step, batches):
        return original(
            self, step, (action(batch) or batch for batch in batches) if step >= number else batches
        )

    monkeypatch.setattr(Trainer, "step", step)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), "Execution.preview_every=8")


@pytest.fixture
def copied(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def test_the_folder_holds_logs_previews_checkpoints_and_the_average(unbroken):
    rows = logged(unbroken)
    assert [row["step"] for row in rows] == [3, 4, 6, 8, 9, 12]
    names = ["adversarial", "centering", "logit_real", "logit_fake", "gradient_norm", "logit_gap/t0.25-0.50"]
    assert {f"discriminator/{name}" for name in names} | {"generator/loss"} <= rows[-1].keys()
    assert [path.name for path in sorted((unbroken / "checkpoints").iterdir())] == [
        "step-000000008",
        "step-000000012",
    ]
    assert [Image.open(path).width > 500 for path in (unbroken / "samples").iterdir()] == [True, True]
    state, model = final_state(unbroken), cafm.load(unbroken)
    assert all(
        t.equal(state[f"generator/average/{name}"]) for name, t in model.generator.state_dict().items()
    )
    assert model.sample([3, "4", None], seed=1).shape == (3, 1, 14, 14)


def test_config_gin_repeats_the_run(unbroken, tmp_path):
    assert_identical(final_state(cafm.train(unbroken / "config.gin", out=tmp_path)), final_state(unbroken))


def test_repeating_a_finished_run_changes_nothing(copied):
    before = {path: path.stat().st_mtime_ns for path in copied.rglob("[!.]*")}
    train(copied)
    assert {path: path.stat().st_mtime_ns for path in copied.rglob("[!.]*")} == before


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("SEED=1", "Run.seed was 0 and is now 1"),
        ("STEPS=11", "has reached step 12"),
        ("generator/Optimizer.clip=1", "generator/Optimizer.clip was not set"),
        ("CAFM.contrastive=@Hinge()", r"was @LeastSquares\(\)"),
    ],
)
def test_another_configuration_is_refused(copied, unbroken, override, message):
    with pytest.raises(UsageError, match=message):
        train(copied, override)
    assert (copied / "config.gin").read_text() == (unbroken / "config.gin").read_text()


def test_a_folder_of_something_else_is_left_alone(tmp_path):
    (tmp_path / "config.gin").write_text("STEPS = 3")
    with pytest.raises(UsageError, match="something else"):
        train(tmp_path)


def test_a_model_without_checkpoints_is_never_trained_over(copied):
    shutil.rmtree(copied / "checkpoints")
    with pytest.raises(UsageError, match="no checkpoint to continue from"):
        train(copied, "STEPS=13")


def test_paths_may_be_respelt_and_signatures_are_neither_stored_nor_compared(unbroken):
    def config(*overrides):
        return Config.load([CAFM], overrides)

    assert not differences(config(f"INIT={unbroken}"), config(f"INIT={unbroken}/samples/../"))
    first, second = (config(f"DATA=a.tar::http://127.0.0.1/b.tar?sig={secret}") for secret in ("one", "two"))
    assert not differences(first, second) and "sig" not in first.text()


def test_a_run_that_blows_up_near_its_end_is_not_finished_and_keeps_its_good_checkpoint(
    tmp_path, monkeypatch
):
    at_step(monkeypatch, 5, lambda batch: batch._replace(x=batch.x * torch.inf))
    with pytest.raises(Diverged):
        train(tmp_path, "Execution.keep=1")
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000000004"]
    assert not (tmp_path / "summary.json").exists()


def test_a_signal_at_the_last_step_still_stops(tmp_path, unbroken, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        at_step(patch, 11, lambda batch: os.kill(os.getpid(), signal.SIGTERM))
        train(tmp_path)
    assert (train(tmp_path) / "model.safetensors").read_bytes() == (
        unbroken / "model.safetensors"
    ).read_bytes()


def test_two_jobs_cannot_share_a_folder(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(UsageError, match="Another job"):
        train(tmp_path)


@pytest.mark.parametrize(
    ("file", "overrides"), [(CAFM, RUN), ("gin/small/afm.gin", [*SHORT, "OptimalTransport.weight=1"])]
)
def test_a_larger_steps_continues_exactly(tmp_path, file, overrides):
    cafm.train(file, [*overrides, "STEPS=6"], tmp_path / "extended")
    folders = [cafm.train(file, overrides, tmp_path / name) for name in ("extended", "whole")]
    assert_identical(*map(final_state, folders))


def test_resuming_needs_no_starting_weights(tmp_path):
    start = cafm.train("gin/small/fm.gin", [*SHORT, "MLP.width=12"], tmp_path / "fm")
    whole = cafm.train(CAFM, [*SHORT_CAFM, f"INIT={start}"], tmp_path / "whole")
    cafm.train(CAFM, [*SHORT_CAFM, f"INIT={start}", "STEPS=6"], tmp_path / "resumed")
    shutil.rmtree(start)
    assert_identical(
        final_state(cafm.train(CAFM, [*SHORT_CAFM, f"INIT={start}"], tmp_path / "resumed")),
        final_state(whole),
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_and_stops(tmp_path, unbroken, monkeypatch, number):
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        at_step(patch, 4, lambda batch: os.kill(os.getpid(), number))
        train(tmp_path)
    assert (tmp_path / "checkpoints" / "step-000000005").exists()
    assert_identical(final_state(train(tmp_path)), final_state(unbroken))


def flip_a_byte(folder):
    (path,) = folder.glob("*.safetensors")
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_byte,
        lambda folder: next(folder.glob("*.safetensors")).unlink(),
        lambda folder: (folder / "manifest.json").write_text('{"form'),
    ],
)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_used(copied, unbroken, caplog, damage):
    damage(copied / "checkpoints" / "step-000000012")
    (copied / "summary.json").unlink()
    with (copied / "metrics.jsonl").open("a") as file:
        file.write('{"step": 13, "cut sho')
    train(copied)
    assert "step-000000012 is damaged" in caplog.text
    assert_identical(final_state(copied), final_state(unbroken))
    assert logged(copied) == logged(unbroken)
    events = EventAccumulator(str(copied)).Reload().Scalars("discriminator/loss")
    assert [event.step for event in events] == [row["step"] for row in logged(unbroken)]


def test_a_full_disk_is_named_and_loses_nothing(copied, monkeypatch):
    def fail(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(UsageError, match="No space left on device"):
        patch.setattr(checkpoints.dcp.HuggingFaceStorageWriter, "write_data", fail)
        train(copied, "STEPS=20", "Execution.keep=1")
    assert {path.name for path in (copied / "checkpoints").iterdir()} == {"step-000000008", "step-000000012"}
    assert logged(train(copied, "STEPS=20"))[-1]["step"] == 20


def test_a_diverging_run_stops_and_keeps_its_last_good_checkpoint(tmp_path, monkeypatch):
    at_step(monkeypatch, 10, lambda batch: batch._replace(x=batch.x * torch.inf))
    with pytest.raises(Diverged, match="not been finite"):
        train(tmp_path, "STEPS=100", "CHECKPOINT_EVERY=10")
    assert all(tensor.isfinite().all() for tensor in final_state(tmp_path).values())
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["discriminator/loss"] is None


@pytest.mark.parametrize(("rate", "warned"), [(0, True), (3e-3, False)])
def test_a_discriminator_that_has_learnt_nothing_is_reported(tmp_path, caplog, rate, warned):
    train(
        tmp_path,
        "WARMUP=60",
        "STEPS=70",
        "BATCH=64",
        "CHECKPOINT_EVERY=99",
        f"discriminator/Optimizer.rate={rate}",
    )
    assert ("learnt nothing" in caplog.text) == warned


def test_out_of_memory_names_micro_batch(tmp_path, monkeypatch):
    at_step(monkeypatch, 0, lambda batch: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UsageError, match="MICRO_BATCH"):
        train(tmp_path)


def test_periodic_scores_begin_with_the_starting_weights_and_keep_the_best(tmp_path):
    overrides = [
        "STEPS=40",
        "REFERENCE=%DATA",
        "Evaluation.every=10",
        "Evaluation.samples=100",
        "Optimizer.rate=0.3",
    ]
    cafm.train("gin/toy/fm.gin", overrides, tmp_path)
    scores = {row["step"]: row["evaluation/fd"] for row in logged(tmp_path)}
    assert list(scores) == [0, 10, 20, 30, 40]
    evaluation = cafm.make("Evaluation", reference=cafm.make("Mixture"), samples=100)
    assert evaluation.score(cafm.load(tmp_path / "best.safetensors"))["fd"] == pytest.approx(
        min(scores.values())
    )
    assert (tmp_path / "samples" / "overview.png").exists()


def test_training_leaves_the_callers_random_state_alone(tmp_path):
    state = torch.get_rng_state()
    train(tmp_path)
    assert torch.get_rng_state().equal(state)


def test_a_run_stored_in_format_1_still_loads_and_resumes(tmp_path, caplog):
    folder = shutil.copytree(FIXTURES / "run_v1", tmp_path / "run")
    assert cafm.load(folder).velocity(torch.ones(1, 1), 0.5).item() == pytest.approx(-0.558015, abs=1e-5)
    caplog.set_level(logging.INFO, "cafm")
    cafm.train(folder / "config.gin", ["STEPS=20"], folder)
    assert "Resuming from step 10" in caplog.text and logged(folder)[-1]["step"] == 20


def test_a_mistake_exits_with_2_and_no_traceback(tmp_path, capsys):
    assert main(["train", "--gin=gin/jit_h16.gin", "--out", str(tmp_path / "run")]) == 2
    assert "--set DATA=" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_post_training_does_not_fall_back_on_the_digits_unasked(tmp_path):
    first = cafm.train("gin/small/fm.gin", [*SHORT, "DATA=digits-test"], tmp_path / "fm")
    with pytest.raises(UsageError, match="trained on 'digits-test', but DATA is at its default"):
        experiment_for("gin/small/cafm.gin", f"INIT={first}")
    assert experiment_for("gin/small/cafm.gin", f"INIT={first}", "DATA=digits").data.info.count == 4000


def test_files_of_one_name_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = [cafm.train(f"gin/{kind}/fm.gin", SHORT).as_posix() for kind in ("small", "toy")]
    assert folders == ["runs/small-fm", "runs/toy-fm"]
