"""BRANCH, and the settings that may change when a run resumes."""

import json
import shutil

import pytest

import cafm
from cafm import UsageError
from cafm.cli import main
from cafm.training.folder import read_summary
from tests.helpers import FIXTURES, SHORT, SHORT_CAFM, assert_identical, final_state
from tests.parallel.launch import finish, free_port, on_loopback, saved_state, start
from tests.training.test_run import logged

CAFM = "gin/small/cafm.gin"
RUN = [*SHORT_CAFM, "WARMUP=6", "STEPS=18", "CHECKPOINT_EVERY=3"]
CURVE = ["discriminator/Optimizer.rate=@Ramp()", "Ramp.start=1e-3", "Ramp.end=1e-4", "Ramp.length=%STEPS"]
SCORED = ["REFERENCE=digits-test", "Evaluation.samples=16", "Evaluation.extractor=@Identity()"]


@pytest.fixture(scope="module")
def fm(tmp_path_factory):
    return cafm.train("gin/small/fm.gin", [*SHORT, "MLP.width=8"], tmp_path_factory.mktemp("fm"))


@pytest.fixture(scope="module")
def warm(fm, tmp_path_factory):
    return cafm.train(
        CAFM, [*RUN, *CURVE, f"INIT={fm}", "Run.steps=%WARMUP"], tmp_path_factory.mktemp("warm")
    )


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    "change",
    [
        "generator/Optimizer.rate=0.01",
        "generator/Optimizer.method=@Muon()",
        "generator/Optimizer.betas=(0.9,0.99)",
    ],
)
def test_a_branch_of_the_warm_up_equals_the_unbroken_run(fm, warm, tmp_path, change):
    assert read_summary(warm)["updates"] == {"generator": 0, "discriminator": 6}
    unbroken = cafm.train(CAFM, [*RUN, *CURVE, f"INIT={fm}", change], tmp_path / "unbroken")
    branch = cafm.train(CAFM, [*RUN, *CURVE, f"BRANCH={warm}", change], tmp_path / "branch")
    assert_identical(final_state(branch), final_state(unbroken))
    assert (branch / "model.safetensors").read_bytes() == (unbroken / "model.safetensors").read_bytes()
    assert logged(branch) == logged(unbroken)
    origin = read(branch / "inputs.json")["branch"]
    assert (origin["run"], origin["step"]) == (str(warm), 6)
    assert any(change.partition("=")[0] in line for line in origin["changes"])


def test_a_branch_resumes_after_its_origin_has_gone_on_or_is_gone(fm, warm, tmp_path):
    origin = shutil.copytree(warm, tmp_path / "origin")
    settings = [*RUN, *CURVE, f"BRANCH={origin}"]
    cafm.train(CAFM, [*settings, "Run.steps=9"], tmp_path / "branch")
    cafm.train(CAFM, [*RUN, *CURVE, f"INIT={fm}"], origin)
    cafm.train(CAFM, [*settings, "Run.steps=12"], tmp_path / "branch")
    with pytest.raises(UsageError, match="--accept BRANCH"):
        cafm.train(CAFM, [*settings, f"BRANCH={origin}/checkpoints/step-000000015"], tmp_path / "branch")
    expected = final_state(origin)
    shutil.rmtree(origin)
    assert_identical(final_state(cafm.train(CAFM, settings, tmp_path / "branch")), expected)
    assert read(tmp_path / "branch" / "inputs.json")["branch"]["step"] == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("STEPS=6", "Raise STEPS"),
        ("MLP.prediction=velocity", "MLP.prediction"),
        ("DISCRIMINATOR_NORM=layer", "must keep the networks"),
        ("Run.interpolant=@GVP()", "Run.interpolant was"),
        (f"INIT={FIXTURES / 'run_v1'}", "INIT has no effect"),
        ("BRANCH=nowhere", "must be a run with a checkpoint"),
    ],
)
def test_a_branch_that_would_misread_its_state_is_refused(warm, tmp_path, change, message):
    with pytest.raises(UsageError, match=message):
        cafm.train(CAFM, [*RUN, f"BRANCH={warm}", change], tmp_path / "branch")
    assert not list(tmp_path.glob("branch/*.*"))


def test_a_branch_may_drop_the_discriminator_but_not_gain_one(fm, warm, tmp_path):
    control = cafm.train([CAFM, "gin/objectives/fm.gin"], [*SHORT, f"BRANCH={warm}"], tmp_path / "control")
    assert read_summary(control)["updates"] == {"generator": 6}
    with pytest.raises(UsageError, match="has no discriminator to continue"):
        cafm.train(CAFM, [*RUN, "MLP.width=8", f"BRANCH={fm}"], tmp_path / "gained")


def test_a_run_of_the_first_release_can_be_branched(tmp_path):
    old = shutil.copytree(FIXTURES / "run_v1", tmp_path / "old")
    config = old / "config.gin"
    branch = cafm.train(config, ["STEPS=16", f"Run.branch={old}"], tmp_path / "branch")
    assert_identical(final_state(branch), final_state(cafm.train(config, ["STEPS=16"], old)))


def test_a_study_branches_its_runs_from_one_warm_up(fm, tmp_path, capsys):
    settings = [*RUN, f"INIT={fm}", *SCORED]
    file = "gin/ablations/generator_rate.gin"
    assert main(["check", f"--gin={file}", *(f"--set={text}" for text in settings)]) == 0
    study = cafm.train(file, settings, tmp_path / "study")
    unbroken = cafm.train(CAFM, [*settings, "generator/Optimizer.rate=1e-3"], tmp_path / "unbroken")
    assert_identical(final_state(study / "faster"), final_state(unbroken))
    assert (study / "faster" / "start.json").read_text() == (unbroken / "start.json").read_text()
    table = (study / "results.txt").read_text()
    assert (cafm.train(file, settings, study) / "results.txt").read_text() == table


def test_the_scores_may_change_when_a_run_resumes(fm, tmp_path):
    settings = [*RUN, f"INIT={fm}"]
    unbroken = cafm.train(CAFM, [*settings, *SCORED], tmp_path / "unbroken")
    run = cafm.train(CAFM, [*settings, "STEPS=9"], tmp_path / "run")
    cafm.train(CAFM, [*settings, "STEPS=12", *SCORED, "Evaluation.samples=8", "Evaluation.every=3"], run)
    cafm.train(CAFM, [*settings, *SCORED], run)
    assert_identical(final_state(run), final_state(unbroken))
    for name in ("scores.json", "start.json"):
        assert read(run / name) == read(unbroken / name)
    assert (run / "best-until-step-12.safetensors").exists() and not (run / "best.json").exists()

    cafm.train(CAFM, [*settings, *SCORED, "REFERENCE=digits"], run)  # it had finished
    assert (
        read(run / "scores-step-000000018.json")
        == read(unbroken / "scores.json")
        != read(run / "scores.json")
    )
    with pytest.raises(UsageError, match="another configuration"):
        cafm.train(CAFM, [*settings, *SCORED, "REFERENCE=digits", "Data.dropout=0.5"], run)


def test_a_source_that_is_only_the_reference_may_change(tmp_path):
    settings = [*SHORT, "Evaluation.samples=16", "DATA=@Ring()"]
    run = cafm.train("gin/toy/fm.gin", [*settings, "REFERENCE=%DATA"], tmp_path)
    before = read(run / "scores.json")
    cafm.train("gin/toy/fm.gin", [*settings, "REFERENCE=@Checkerboard()"], run)
    assert read(run / "scores.json") != before
    with pytest.raises(UsageError, match=r"Ring\.deviation was"):
        cafm.train("gin/toy/fm.gin", [*settings, "REFERENCE=%DATA", "Ring.deviation=0.5"], run)


@pytest.mark.slow
def test_two_sharded_ranks_branch_exactly(fm, tmp_path):
    settings = [*RUN, "PARALLEL=fsdp", "Optimizer.method=@Muon()"]
    runs = {
        "warm": [f"INIT={fm}", "Run.steps=%WARMUP"],
        "branch": [f"BRANCH={tmp_path / 'warm'}", "generator/Optimizer.rate=0.01", *SCORED],
        "unbroken": [f"INIT={fm}", "generator/Optimizer.rate=0.01", *SCORED],
    }
    finish(
        start(
            [(CAFM, [*settings, *more], tmp_path / name) for name, more in runs.items()],
            on_loopback(free_port()),
        )
    )
    assert_identical(saved_state(tmp_path / "branch"), saved_state(tmp_path / "unbroken"))
    assert read(tmp_path / "branch" / "start.json") == read(tmp_path / "unbroken" / "start.json")


def test_check_says_what_a_branch_changes(warm, capsys):
    settings = [*RUN, *CURVE, f"BRANCH={warm}", "Alternating.ratio=5"]
    assert main(["check", f"--gin={CAFM}", *(f"--set={text}" for text in settings)]) == 0
    assert "Alternating.ratio was 2 and is now 5" in "".join(capsys.readouterr())


def test_a_branch_needs_no_init_and_takes_none_in_vain(fm, tmp_path):
    init = shutil.copytree(fm, tmp_path / "init")
    warm = cafm.train(CAFM, [*RUN, f"INIT={init}", "STEPS=6"], tmp_path / "warm")
    cafm.train("gin/small/fm.gin", [*SHORT, "MLP.width=8", "STEPS=13"], init)
    for steps in (9, 12):
        branch = cafm.train(CAFM, [*RUN, *SCORED, f"BRANCH={warm}", f"STEPS={steps}"], tmp_path / "branch")
    assert not (branch / "start.json").exists()  # those weights are gone
    with pytest.raises(UsageError, match="INIT has no effect"):
        cafm.train(
            "gin/small/fm.gin", [*SHORT, "STEPS=20", f"BRANCH={init}", f"INIT={fm}"], tmp_path / "other"
        )
