"""What a study's report averages, what it reveals, and what it replaces."""

from dataclasses import replace

import pytest
from PIL import Image

import cafm
from cafm import UsageError
from cafm.config.config import Config
from cafm.evaluation import Scores, reports
from cafm.studies.plan import Plan
from cafm.studies.report import Outcome, report
from cafm.utils.files import write_text
from tests.helpers import CPU, FIXTURES
from tests.studies.test_study import results

ONE_RUN = ["Study.runs=['fm']", "Execution.preview_every=None"]
URLS = (
    "Trial.grid={'DATA': ['https://example.invalid/a/?sig=SECRET', 'https://example.invalid/ab/?sig=SECRET']}"
)


def test_seeds_scored_against_different_references_are_never_averaged(study, tmp_path):
    overrides = [*ONE_RUN, "Study.seeds=[1, 2, 3]"]
    folder = cafm.train(study, overrides, tmp_path / "out")
    scores = Scores.load(folder / "fm-seed=2" / "scores.json")
    replace(scores, reference=scores.reference | {"digest": "f" * 64}).save(
        folder / "fm-seed=2" / "scores.json"
    )
    plan = Plan(Config.load([study], overrides))
    outcomes = [Outcome.read(job, folder, None) for job in plan.jobs]
    report(plan.study, outcomes, None, next(plan.rehearse())[1], folder, CPU)
    text = (folder / "results.txt").read_text()
    rows = {line.split()[0]: line for line in text.splitlines() if line.startswith("fm")}
    assert {name: "±" in line for name, line in rows.items()} == {"fm-seed=1,3": True, "fm-seed=2": False}
    assert "their scores differ in reference" in text
    assert len({row["reference"] for row in results(folder).values()}) == 2


def test_a_report_spares_a_table_that_was_edited(study, tmp_path):
    overrides = [*ONE_RUN, "Study.seeds=None"]
    folder = cafm.train(study, overrides, tmp_path / "out")
    (folder / ".cafm-study.json").write_text("{")
    (folder / "results.csv").chmod(0o600)
    cafm.train(study, overrides, folder)
    assert (folder / "results.csv").stat().st_mode & 0o777 == 0o600
    with (folder / "results.txt").open("a") as file:
        file.write("my note")
    with pytest.raises(UsageError, match=r"results\.txt is not from this study, or has been edited"):
        cafm.train(study, overrides, folder)
    assert (folder / "results.txt").read_text().endswith("my note")


def test_signatures_stay_out_of_names_and_leave_those_of_older_folders(study, tmp_path):
    overrides = ["Study.runs=['fm', 'cafm']", "Study.seeds=[1]", f"fm/{URLS}", f"cafm/{URLS}"]
    plan, folder = Plan(Config.load([study], overrides)), tmp_path / "out"
    names = [job.name for job in plan.jobs]
    assert names[:2] == [f"fm-DATA=https_example.invalid_{name}-seed=1" for name in ("a", "ab")]
    header = (FIXTURES / "run_v1" / "config.gin").read_text().splitlines()[0]
    for job in plan.jobs:
        init = job.parent and job.parent.name.replace("-seed", "_sig=EXPIRED-seed")
        old = folder / job.name.replace("-seed", "_sig=EXPIRED-seed")
        write_text(old / "config.gin", f"{header}\n{job.starting_from(init).text()}")
    plan.rename_signed_folders(folder)
    assert {path.name for path in folder.iterdir()} == set(names)
    for job in plan.jobs:
        text = (folder / job.name / "config.gin").read_text()
        assert "sig=" not in text and job.config.macros["DATA"].value.partition("?")[0] in text


def test_names_stay_text_in_figures(monkeypatch):
    name, drawn, as_png = r"_$\nonsense$", [], reports._as_png
    monkeypatch.setattr(reports, "_as_png", lambda figure, dpi: drawn.append(figure) or as_png(figure, dpi))
    reports.plot_curves([(name, [(1, [{name: 2.0}])])], {name: name}, "step")
    reports.plot_pictures({name: Image.new("RGB", (8, 8))})
    assert [figure.axes[0].get_title() for figure in drawn] == [name, name]
    assert [text.get_text() for text in drawn[0].legends[0].get_texts()] == [name]
