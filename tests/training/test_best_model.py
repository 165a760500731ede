"""A run that stops by its scores hands back the best model, whatever happens to it on the way."""

import json
import shutil

import pytest

import cafm
from cafm.models.files import read_weights
from cafm.training.outputs import Outputs
from cafm.training.trainer import Trainer
from tests.helpers import FIXTURES, assert_identical, final_state
from tests.parallel.launch import finish, free_port, on_loopback, start
from tests.training.test_auto import FILE, NO_PICTURES, init, result, scores, settings, summary  # noqa: F401

STOPS = ["EarlyStopping.gain=0.9", "EarlyStopping.patience=2"]  # after its second score
RUINOUS = ["generator/Optimizer.method=@AdamW()", "generator/Optimizer.rate=10"]


class Killed(BaseException):
    pass


def killed(overrides, folder, cls, method, call):
    """Train until that call of a method, and leave the folder as a kill would."""
    original, calls = getattr(cls, method), iter(range(call - 1))

    def fail(*arguments):
        if next(calls, None) is None:
            raise Killed
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(cls, method, fail)
        cafm.train(FILE, overrides, folder)


@pytest.fixture
def overrides(settings):  # noqa: F811
    return [*settings, *STOPS, NO_PICTURES]


@pytest.fixture
def improved(overrides, init, tmp_path):  # noqa: F811
    """A stopped run whose result is better than both its start and its latest weights."""
    poor = cafm.train(init / "config.gin", ["STEPS=2"], tmp_path / "poor")
    overrides += [f"INIT={poor}", *RUINOUS]
    run = cafm.train(FILE, overrides, tmp_path / "run")
    for name in ("model", "best"):
        shutil.copy(init / "model.safetensors", run / f"{name}.safetensors")
    return run


def test_a_branch_keeps_the_result_of_its_origin(improved, init, overrides, tmp_path):  # noqa: F811
    branch = cafm.train(FILE, [*overrides, f"BRANCH={improved}", "Execution.previews=2"], tmp_path / "branch")
    assert summary(branch)["steps"] == 40 and (branch / "comparison.png").exists()
    assert_identical(read_weights(branch).tensors, read_weights(init).tensors)


@pytest.mark.slow
def test_a_branch_on_two_sharded_ranks_keeps_it_too(improved, init, overrides, tmp_path):  # noqa: F811
    branch = (FILE, [*overrides, f"BRANCH={improved}", "PARALLEL=fsdp"], tmp_path / "branch")
    finish(start([branch], on_loopback(free_port())))
    assert summary(tmp_path / "branch")["steps"] == 40
    assert_identical(read_weights(tmp_path / "branch").tensors, read_weights(init).tensors)


@pytest.mark.parametrize(("cls", "method"), [(Outputs, "_score"), (Trainer, "step")])
@pytest.mark.parametrize("change", ["BRANCH", "REFERENCE"])
def test_a_kill_does_not_undo_a_new_contest(improved, overrides, change, cls, method, tmp_path):
    overrides.append(f"BRANCH={improved}" if change == "BRANCH" else "REFERENCE=digits-test")
    runs = [tmp_path / name for name in ("resumed", "unbroken")]
    for run in runs if change == "REFERENCE" else ():
        shutil.copytree(improved, run)
    killed(overrides, runs[0], cls, method, call=2)
    for run in runs:
        cafm.train(FILE, overrides, run)
    assert summary(runs[0])["steps"] == summary(runs[1])["steps"] == 40
    assert result(runs[0]) < json.loads((runs[0] / "start.json").read_text())["values"]["fd"]
    assert_identical(*map(final_state, runs))
    assert_identical(*(read_weights(run).tensors for run in runs))


def test_a_kill_between_checkpoints_changes_nothing(overrides, tmp_path):
    overrides += ["EarlyStopping.patience=4", "CHECKPOINT_EVERY=18"]
    killed(overrides, tmp_path / "resumed", Trainer, "step", call=35)
    runs = [cafm.train(FILE, overrides, tmp_path / name) for name in ("resumed", "unbroken")]
    assert scores(runs[0]) == scores(runs[1]) and result(runs[0]) == min(scores(runs[0]).values())
    assert_identical(*(read_weights(run).tensors for run in runs))


def test_a_damaged_best_model_does_not_replace_the_result(improved, init, overrides):  # noqa: F811
    (improved / "best.safetensors").write_bytes((improved / "best.safetensors").read_bytes()[:-9])
    (improved / "summary.json").unlink()
    cafm.train(FILE, overrides, improved)
    assert_identical(read_weights(improved).tensors, read_weights(init).tensors)


def test_the_stored_summary_of_a_stopped_run_marks_it_complete(improved, overrides, caplog):
    stored = FIXTURES / "summary-stopped.json"
    assert summary(improved).keys() == json.loads(stored.read_text()).keys()
    shutil.copy(stored, improved / "summary.json")
    with caplog.at_level("INFO", "cafm"):
        cafm.train(FILE, overrides, improved)
    assert "is complete" in caplog.text and (improved / "summary.json").read_bytes() == stored.read_bytes()
