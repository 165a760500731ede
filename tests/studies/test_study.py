import csv
import shutil
import statistics

import pytest
from PIL import Image

import cafm
from cafm import UsageError
from cafm.cli import main
from cafm.config.config import Config
from cafm.studies.plan import Plan
from tests.helpers import assert_identical, final_state


def results(folder):
    with (folder / "results.csv").open() as file:
        return {row.pop("run"): row for row in csv.DictReader(file)}


def test_a_study_tabulates_grids_seeds_and_failures_and_redoes_only_what_is_broken(study, tmp_path, capsys):
    folder = cafm.train(study, out=tmp_path / "out")
    rows, printed = results(folder), capsys.readouterr().out
    grid = [f"cafm-contrastive={name}-seed={seed}" for name in ("Hinge", "LeastSquares") for seed in (1, 2)]
    assert list(rows) == ["fm-seed=1", "fm-seed=2", *grid, "broken-seed=1", "orphan-seed=1"]
    assert [row["status"] for row in rows.values()][-3:] == [
        "finished",
        "diverged",
        "not run: broken-seed=1 diverged",
    ]
    assert f"INIT = '{folder}/fm-seed=2'" in (folder / grid[1] / "config.gin").read_text()
    distances = [float(rows[f"fm-seed={seed}"]["fd"]) for seed in (1, 2)]
    mean, deviation = map(
        float, next(line for line in printed.splitlines() if line.startswith("fm ")).split()[1:4:2]
    )
    assert [mean, deviation] == pytest.approx(
        [statistics.mean(distances), statistics.stdev(distances)], abs=0.01
    )
    assert all(Image.open(folder / name).width > 500 for name in ("curves.png", "samples.png"))

    before, untouched = (
        final_state(folder / grid[0]),
        (folder / grid[1] / "model.safetensors").stat().st_mtime_ns,
    )
    for name in ("summary.json", "model.safetensors"):
        (folder / grid[0] / name).unlink()
    assert results(cafm.train(study, out=folder)) == rows
    assert_identical(final_state(folder / grid[0]), before)
    assert (folder / grid[0] / "model.safetensors").exists()
    assert (folder / grid[1] / "model.safetensors").stat().st_mtime_ns == untouched
    with pytest.raises(UsageError, match="cannot change from 12 to"):
        cafm.train(study, ["fm/STEPS=14"], folder)
    moved = folder.rename(tmp_path / "moved")
    assert results(cafm.train(study, out=moved)) == rows
    for seed in (1, 2):
        shutil.rmtree(moved / f"fm-seed={seed}")
    with pytest.raises(UsageError, match="has changed since"):
        cafm.train(study, ["fm/Optimizer.rate=0.1"], moved)


def test_runs_scored_against_different_references_get_separate_tables(study, tmp_path, capsys):
    grid = "fm/Trial.grid={'DATA': [@Ring(), @Checkerboard()]}"
    folder = cafm.train(study, ["Study.runs=['fm']", "Study.seeds=None", grid], tmp_path / "out")
    assert capsys.readouterr().out.count("precision") == 2
    assert len({row["reference"] for row in results(folder).values()}) == 2


def lengths(file, *overrides):
    return {
        job.name: experiment.run.steps for job, experiment in Plan(Config.load([file], overrides)).rehearse()
    }


def test_the_command_line_outranks_a_runs_bindings_which_outrank_those_for_all(study):
    overrides = ["Study.runs=['fm', 'cafm']", "Study.seeds=None", "cafm/Trial.grid=None"]
    assert lengths(study, *overrides) == {"fm": 12, "cafm": 10}
    assert lengths(study, *overrides, "STEPS=20", "WARMUP=1") == {"fm": 20, "cafm": 20}
    assert lengths(study, *overrides, "cafm/STEPS=30", "STEPS=20") == {"fm": 20, "cafm": 30}
    assert lengths("gin/ablations/length.gin", "STEPS=600") == {
        "pretraining": 600,
        "base": 600,
        "twofold": 1200,
    }


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cafn/Trial.init=fm", "Did you mean cafm"),
        ("cafn/STEPS=3", "Study.runs has no cafn. Did you mean cafm"),
        ("fm/WARMUP=3", "WARMUP has no effect"),
        ("STPES=3", "Did you mean STEPS"),
        ("cafm/Trial.grid={'Centering.wait': [1]}", "Did you mean weight"),
        ("cafm/Trial.grid={'R1.weight': [1, 2]}", "R1.weight has no effect"),
        ("cafm/Trial.grid={'STEPS': [9, 9]}", "twice"),
        ("cafm/Trial.init=orphan", "not before it"),
        ("Optimizer.rate=1", r"outranked by.*in the run cafm"),
        ("cafm/Run.seed=5", "SEED has no effect"),
        ("cafm/INIT=elsewhere", "needs cafm/Trial.init = None"),
        ("fm/Run.interpolant=@GVP()", "trained on the interpolant GVP"),
        ("Study.held_out=nowhere", "held_out cannot be scored"),
        ("SEED=3", "varies SEED"),
        ("orphan/BATCH=0", "In the run orphan"),
    ],
)
def test_mistakes_stop_a_study_before_its_first_run(study, tmp_path, override, message):
    with pytest.raises(UsageError, match=message):
        cafm.train(study, [override], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_quick_start_ends_with_a_table_and_a_picture(tmp_path, capsys):
    short = ["STEPS=20", "WARMUP=2", "Evaluation.samples=100", "Classifier.steps=5", "Execution.previews=10"]
    assert (
        main(["train", "--gin=gin/quickstart.gin", f"--out={tmp_path}", *(f"--set={s}" for s in short)]) == 0
    )
    rows = results(tmp_path)
    assert list(rows) == ["fm", "cafm", "fm_control", "real (held out)"]
    assert all(float(row[name]) > 0 for row in rows.values() for name in ("fd", "unit_fd", "accuracy"))
    assert "fm_control" in capsys.readouterr().out and (tmp_path / "samples.png").exists()


@pytest.mark.parametrize("name", ["results.csv", "results.txt", "curves.png", "samples.png"])
def test_a_study_never_replaces_files_that_it_did_not_write(study, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match="not from this study"):
        cafm.train(study, out=tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_the_quick_start_holds_digits_out_only_against_digits():
    study = Plan(Config.load(["gin/quickstart.gin"])).study
    assert [study.held_out_for(name) for name in ("digits", "shards")] == ["digits-test", None]
