"""The manual's commands and examples, run in order in an empty folder with shortened training."""

import gzip
import re
import shlex
import shutil
import struct
from itertools import dropwhile

import numpy as np
import pytest

import cafm
from cafm.cli import build_parser, main
from cafm.config.config import Config
from cafm.studies.plan import Plan, is_study
from tests.helpers import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")])
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FASHION = "/usr/share/datasets/fashion-mnist"
SHORTER = {  # by what a configuration must have to use them
    "Run.steps": ["STEPS=18", "BATCH=8", "Execution.previews=2"],
    "WARMUP": ["WARMUP=1"],
    "Study.seeds": ["Study.seeds=[1]"],
    "REFERENCE": ["Evaluation.samples=20"],
}
QUICK_SCORES = {"Classifier": "Classifier(steps=2)"}


def blocks(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def commands(text):
    """The arguments of each call of cafm, however it is launched."""
    for line in text.replace("\\\n", " ").splitlines():
        words = shlex.split(line.replace("python tools/run.py", "cafm train"), comments=True)
        if arguments := list(dropwhile(lambda word: word != "cafm", words))[1:]:
            yield arguments


def shortened(arguments):
    options = build_parser().parse_args(arguments)
    if arguments[0] in ("evaluate", "sweep"):
        return [*(QUICK_SCORES.get(word, word) for word in arguments), "--count=20", "--steps=2"]
    if arguments[0] != "train":
        return arguments
    config = Config.load(options.gin, options.set)
    parts = [config, *(job.config for job in Plan(config).jobs)] if is_study(config) else [config]
    names = {
        str(key) for part in parts for key, binding in part.bindings.items() if binding.value is not None
    }
    extra = [text for name, texts in SHORTER.items() if name in names for text in texts]
    if "REFERENCE" in names and any("Classifier" in str(b.value) for p in parts for b in p.bindings.values()):
        extra.append("Classifier.steps=2")
    return [*arguments, *(f"--set={text}" for text in extra)]


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """What the pages take for granted: a finished quick start, and files like Fashion-MNIST's."""
    folder = tmp_path_factory.mktemp("given")
    assert main(shortened(["train", "--gin=gin/quickstart.gin", f"--out={folder}/runs/quickstart"])) == 0
    (folder / "idx").mkdir()
    random = np.random.default_rng(0)
    for split in ("train", "t10k"):
        images, labels = random.integers(256, size=(100, 28, 28)), np.arange(100) % 10
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            data = gzip.compress(header + array.astype("uint8").tobytes())
            (folder / "idx" / f"{split}-{name}-ubyte.gz").write_bytes(data)
    return folder


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(kind == "sh" and any(commands(text)) for kind, text in blocks(page))],
    ids=lambda page: page.name,
)
def test_examples_run(page, given, tmp_path, monkeypatch):
    shutil.copytree(given, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    names = {"cafm": cafm}
    for language, text in blocks(page):
        if named := re.match(r"# (\w+\.(?:gin|py))\n", text):
            (tmp_path / named[1]).write_text(text, encoding="utf-8")
        elif language == "python":
            exec(text, names)
        elif language == "sh":
            for arguments in commands(text.replace(FASHION, "idx")):
                assert main(shortened(arguments)) == 0, arguments


@pytest.mark.parametrize(
    "arguments",
    [call for page in PAGES for kind, text in blocks(page) if kind == "console" for call in commands(text)],
    ids=" ".join,
)
def test_commands_that_need_a_cluster_or_a_download_are_well_formed(arguments):
    options = build_parser().parse_args(arguments)
    assert not hasattr(options, "gin") or Config.load(options.gin, options.set).bindings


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
