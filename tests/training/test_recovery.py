"""Damage, slips and stalls lose nothing, and a run says how it went."""

import json
import os
import shutil
import signal
import threading
import time
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cafm
from cafm import UsageError
from cafm.core.state_dicts import tensors_of
from cafm.data.batches import Feed
from cafm.training.logs import read_metrics
from cafm.training.updates import count_updates
from cafm.utils.errors import Interrupted
from tests.helpers import SHORT, SHORT_CAFM, assert_identical, final_state, trainer_for
from tests.training.test_run import CAFM, at_step

SCORED = [
    "REFERENCE=digits-test",
    "Evaluation.extractor=@Identity()",
    "Evaluation.samples=16",
    "Heun.steps=2",
]
RUN = [*SHORT_CAFM, *SCORED, "Sampling.sampler=@Heun()", "MLP.width=8", "CHECKPOINT_EVERY=4"]
LAST = "checkpoints/step-000000012"


def train(folder, *overrides, **options):
    return cafm.train(CAFM, [*RUN, *overrides], folder, **options)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def copied(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def assert_restored(folder, unbroken):
    assert_identical(final_state(folder), final_state(unbroken))
    for name in ("model.safetensors", "scores.json"):
        assert (folder / name).read_bytes() == (unbroken / name).read_bytes()
    assert json.loads((folder / "summary.json").read_text())["updates"] == {
        "generator": 3,
        "discriminator": 9,
    }


DAMAGE = {
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    "empty": lambda data: b"",
    "other JSON": lambda data: b"[1]\n",
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "name", ["model.safetensors", "summary.json", "scores.json", f"{LAST}/manifest.json"]
)
def test_a_damaged_result_is_made_again(copied, unbroken, name, damage):
    (copied / name).write_bytes(DAMAGE[damage]((copied / name).read_bytes()))
    if "manifest" in name:
        (copied / "model.safetensors").unlink()
    assert_restored(train(copied), unbroken)


def test_a_changed_digit_in_a_manifest_and_stray_files_do_no_harm(copied, unbroken, caplog):
    manifest = copied / LAST / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format": 2', '"format": 9'))
    (copied / "checkpoints/step-000000008/._shard.safetensors").write_text("left by macOS")
    (copied / ".123.partial.model.safetensors").write_text("left by a kill")
    (copied / "metrics.jsonl").write_bytes(b"\0\xff\n{}\n" + (copied / "metrics.jsonl").read_bytes())
    (copied / "summary.json").unlink()
    assert_restored(train(copied), unbroken)
    assert "is damaged" in caplog.text and not list(copied.glob(".*partial*"))


@pytest.mark.parametrize("name", ["inputs.json", "config.gin"])
def test_damage_that_cannot_be_repaired_is_a_message(copied, name):
    (copied / name).write_bytes(bytes(100))
    with pytest.raises(UsageError, match=f"{name} is damaged"):
        train(copied)


def test_a_damaged_model_without_checkpoints_is_a_message(copied):
    shutil.rmtree(copied / "checkpoints")
    (copied / "model.safetensors").write_bytes(bytes(100))
    with pytest.raises(UsageError, match="no checkpoint to rebuild it from"):
        train(copied)


def test_a_mistyped_steps_can_be_undone_or_corrected(copied, unbroken, monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        at_step(patch, 30, lambda batch: os.kill(os.getpid(), signal.SIGTERM))
        train(copied, "STEPS=12000000")
    assert (copied / "scores-step-000000012.json").read_bytes() == (unbroken / "scores.json").read_bytes()
    assert (
        read_metrics(train(shutil.copytree(copied, tmp_path / "on"), "STEPS=40") / "metrics.jsonl")[-1][
            "step"
        ]
        == 40
    )
    assert_restored(train(copied), unbroken)
    assert read_metrics(copied / "checkpoints/abandoned-step-000000031/metrics.jsonl")[-1]["step"] == 31


def test_a_finished_extension_is_undone_only_on_request(copied, unbroken):
    train(copied, "STEPS=30")
    with pytest.raises(UsageError, match="--accept STEPS"):
        train(copied)
    assert_restored(train(copied, accept="STEPS"), unbroken)


def stall():
    threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGTERM]).start()
    time.sleep(60)


def fail():
    raise UsageError("too many corrupt samples")


@pytest.mark.parametrize(("trouble", "raised"), [(stall, Interrupted), (fail, UsageError)])
def test_a_run_saves_when_its_data_stalls_or_fails(tmp_path, unbroken, monkeypatch, trouble, raised):
    original, calls = Feed.__next__, Counter()

    def troubled(feed):
        calls[feed] += 1
        return trouble() if calls[feed] == 8 else original(feed)

    with monkeypatch.context() as patch, pytest.raises(raised):
        patch.setattr(Feed, "__next__", troubled)
        train(tmp_path)
    assert (tmp_path / "checkpoints/step-000000007").exists()
    assert_restored(train(tmp_path), unbroken)


@pytest.mark.parametrize("place", ["", "checkpoints/step-000000012"])
def test_a_runs_discriminator_comes_from_its_checkpoint(unbroken, place):
    trainer = trainer_for(CAFM, *RUN, f"Run.discriminator_init={unbroken / place}")
    prefix = "discriminator/weights/"
    saved = {n.removeprefix(prefix): t for n, t in final_state(unbroken).items() if n.startswith(prefix)}
    assert_identical(tensors_of(trainer.players["discriminator"].model), saved)


def test_a_generator_never_passes_for_a_discriminator(tmp_path):
    run = cafm.train("gin/toy/fm.gin", SHORT, tmp_path)  # in one dimension, both have the same shapes
    for location, message in (
        (run, "without a discriminator"),
        (run / "model.safetensors", "holds a generator"),
    ):
        with pytest.raises(UsageError, match=message):
            trainer_for("gin/toy/cafm.gin", f"Run.discriminator_init={location}")


@pytest.mark.parametrize(("rate", "worse"), [(1e-2, False), (3, True)])
def test_a_run_ends_with_its_scores_beside_its_starts(tmp_path, caplog, monkeypatch, rate, worse):
    settings = ["STEPS=60", "REFERENCE=%DATA", "Evaluation.samples=200", "Execution.preview_every=None"]
    start = cafm.train("gin/toy/fm.gin", [*settings, "STEPS=1"], tmp_path / "start")
    caplog.clear()
    run = cafm.train(
        "gin/toy/fm.gin", [*settings, f"INIT={start}", f"Optimizer.rate={rate}"], tmp_path / "run"
    )
    assert (run / "start.json").read_bytes() == (start / "scores.json").read_bytes()
    assert "\nstart " in caplog.text and "\nend " in caplog.text
    assert ("worse than it began" in caplog.text) == worse


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(
    st.integers(1, 5),
    st.integers(0, 20),
    st.lists(st.tuples(st.integers(0, 60), st.integers(1, 5)), max_size=3),
    st.integers(1, 80),
)
def test_a_schedule_counts_its_updates_without_stepping(ratio, warmup, changes, steps):
    schedule = cafm.make("Alternating", ratio=ratio, warmup=warmup, changes=changes)
    assert count_updates(schedule, steps) == Counter(map(schedule, range(steps)))


def test_a_users_schedule_is_only_sampled_in_a_very_long_run():
    calls = Counter()

    def schedule(step):
        calls["all"] += 1
        return "generator" if step % 17 == 16 else "discriminator"

    assert count_updates(schedule, 17 * 10**9)["generator"] == pytest.approx(10**9, rel=0.01)
    assert calls["all"] <= 200_000


def test_going_back_restores_the_best_model_and_the_previews(tmp_path):
    periodic = ["Evaluation.every=12", "Execution.preview_every=12", "generator/Optimizer.rate=0.01"]
    kept = ("best.json", "best.safetensors")
    before = [(train(tmp_path, *periodic) / name).read_bytes() for name in kept]
    train(tmp_path, *periodic, "STEPS=24")
    (tmp_path / "best.safetensors").write_bytes(b"a later model")
    train(tmp_path, *periodic, accept="STEPS")
    assert [(tmp_path / name).read_bytes() for name in kept] == before
    assert [path.name for path in (tmp_path / "samples").iterdir()] == ["step-000000012.png"]
    assert (
        tmp_path / "checkpoints/abandoned-step-000000024/best.safetensors"
    ).read_bytes() == b"a later model"
