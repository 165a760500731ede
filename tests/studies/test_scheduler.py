"""Runs of a study side by side, in real processes."""

import os
import signal

import pytest

import cafm
from cafm import UsageError
from cafm.config.config import Config
from cafm.parallel.world import World
from cafm.studies.plan import Plan
from cafm.studies.scheduler import process_count
from cafm.training.folder import saved_checkpoints
from cafm.training.trainer import Trainer
from cafm.utils.errors import Interrupted
from tests.helpers import CPU, assert_identical, final_state
from tests.studies.test_study import results

STUDY = """
Study.runs = ['first', 'second', 'third', 'broken', 'orphan']
Study.workers = 2
Trial.file = 'gin/toy/fm.gin'
STEPS = 12
BATCH = 16
Execution.preview_every = None

second/SEED = 1
third/Trial.init = 'second'
broken/Optimizer.rate = 1e30
orphan/Trial.init = 'broken'
"""


@pytest.fixture
def study(tmp_path):
    (tmp_path / "study.gin").write_text(STUDY)
    return tmp_path / "study.gin"


def test_two_processes_give_the_runs_of_one(study, tmp_path, capfd):
    together = cafm.train(study, out=tmp_path / "together")
    assert "second 100%" in capfd.readouterr().err
    alone = cafm.train(study, ["Study.workers=1"], tmp_path / "alone")
    for name in ("first", "second", "third"):
        assert_identical(final_state(together / name), final_state(alone / name))
    statuses = [row["status"] for row in results(together).values()]
    assert statuses == ["finished"] * 3 + ["diverged", "not run: broken diverged"]


@pytest.mark.slow
def test_a_signal_to_the_study_saves_every_run(study, tmp_path, monkeypatch):
    step, log = Trainer.step, tmp_path / "out" / "second" / "metrics.jsonl"

    def signalling(*given):
        if log.exists() and log.stat().st_size:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(*given)

    monkeypatch.setattr(Trainer, "step", signalling)
    with pytest.raises(Interrupted):
        cafm.train(study, ["STEPS=500000", "CHECKPOINT_EVERY=500000"], tmp_path / "out")
    assert [len(saved_checkpoints(tmp_path / "out" / name)) for name in ("first", "second")] == [1, 1]


@pytest.mark.slow
def test_a_mistake_in_the_other_process_is_a_message(study, tmp_path):
    from filelock import FileLock

    (tmp_path / "out" / "second").mkdir(parents=True)
    with FileLock(tmp_path / "out" / "second" / ".lock"), pytest.raises(UsageError, match="Another job"):
        cafm.train(study, out=tmp_path / "out")


@pytest.mark.parametrize(
    ("file", "overrides", "count"),
    [
        ("gin/quickstart.gin", [], 2),
        ("gin/fashion.gin", ["DATA=None", "REFERENCE=None"], 4),
        ("gin/quickstart.gin", ["Study.workers=1"], 1),
        ("gin/quickstart.gin", ["STEPS=100", "WARMUP=1"], 1),
        ("gin/quickstart.gin", ["JiT.width=1024"], 1),
        ("gin/quickstart.gin", ["cafm/CAFM.contrastive=@FromANotebook()"], 1),
    ],
)
def test_only_small_runs_that_another_process_can_build_share_the_cores(four_cores, file, overrides, count):
    if "Notebook" in str(overrides):
        cafm.register("contrastive")(
            type("FromANotebook", (type(cafm.make("Hinge")),), {"__module__": __name__})
        )
    plan = Plan(Config.load([file], overrides))
    assert process_count(plan, [experiment for _, experiment in plan.rehearse()], World(CPU)) == count
