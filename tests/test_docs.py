"""The manual's commands and examples, run in order in an empty folder with shortened training."""

import gzip
import re
import shlex
import shutil
import struct
from itertools import dropwhile
from typing import get_type_hints

import numpy as np
import pytest
from PIL import Image

from cafm.cli import build_parser, main
from cafm.config.config import Config
from cafm.config.syntax import Key
from cafm.core import registry
from cafm.core.contracts.options import OPTIONS
from cafm.studies.plan import Plan, is_study
from tests.helpers import ROOT
from tools import draw_method

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")])
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FILE_NAME = re.compile(r"# (\w+\.(?:gin|py))\n")  # the first line of a block that is saved, not run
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


def has_examples(page):
    return any(
        (kind == "sh" and any(commands(text))) or (kind == "python" and not FILE_NAME.match(text))
        for kind, text in blocks(page)
    )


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
    if not any("Alternating" in str(part.get(Key("", "Run", "schedule"))) for part in parts):
        names.discard("WARMUP")
    extra = [text for name, texts in SHORTER.items() if name in names for text in texts]
    if "Run.steps=%WARMUP" in options.set:
        extra.remove("STEPS=18")  # which would have no effect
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


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, given, tmp_path, monkeypatch):
    shutil.copytree(given, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_COMPONENTS", registry.components())  # forget the page's components
    names = {"__name__": __name__}
    for language, text in blocks(page):
        if named := FILE_NAME.match(text):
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_and_folders_that_a_page_names_exist(page):
    pattern = r"`((?:cafm|components|examples|gin|tests|tools)/[\w/]*(?:/|\.py|\.gin|\.sbatch))`"
    assert [
        name for name in re.findall(pattern, page.read_text(encoding="utf-8")) if not (ROOT / name).exists()
    ] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_every_optional_attribute_is_explained():
    page = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    names = {name for options in OPTIONS.values() for name in get_type_hints(options)}
    assert names and [name for name in names if not re.search(rf"`{name}[`(]", page)] == []


def test_the_methods_picture_can_be_drawn_again(tmp_path):
    draw_method.draw(tmp_path / "method.png", warmup=1, steps=11, samples=100)
    with Image.open(tmp_path / "method.png") as new, Image.open(ROOT / "docs" / "method.png") as shipped:
        assert new.size == shipped.size
