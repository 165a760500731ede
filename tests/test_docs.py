"""The manual's commands and examples, run in order in an empty folder with shortened training."""

import re
import shlex

import pytest

from cafm.cli import main
from cafm.config.config import Config
from cafm.studies.plan import Plan, is_study
from tests.helpers import ROOT

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
SHORTER = ["STEPS=18", "WARMUP=1", "Execution.previews=4", "Evaluation.samples=50", "Classifier.steps=2"]


def shortened(arguments):
    """With those of the overrides that the configuration has a use for."""
    config = Config.load(text.removeprefix("--gin=") for text in arguments if text.startswith("--gin="))
    study = is_study(config)
    names = {
        str(key)
        for part in ([job.config for job in Plan(config).jobs] if study else [config])
        for key in part.bindings
    }
    usable = SHORTER if study else [text for text in SHORTER[:3] if text != "WARMUP=1" or "WARMUP" in names]
    return [*arguments, *(f"--set={text}" for text in usable)]


@pytest.mark.parametrize("page", ["training.md", "studies.md", "extending.md"])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = 0
    for language, text in BLOCK.findall((ROOT / "docs" / page).read_text(encoding="utf-8")):
        if named := re.match(r"# (\w+\.(?:gin|py))\n", text):
            (tmp_path / named[1]).write_text(text, encoding="utf-8")
        elif language == "python":
            exec(text, {})
        elif language == "sh":
            for line in text.splitlines():
                program, *arguments = shlex.split(line)
                assert program == "cafm"
                assert main(shortened(arguments) if arguments[0] == "train" else arguments) == 0, line
                commands += 1
    assert commands


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
