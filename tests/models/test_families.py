"""Mistakes in a family of one's own are blamed on the family, and missing imports are named."""

import pytest
import torch

import cafm
from cafm.cli import main
from cafm.core import registry
from tests.helpers import FIXTURES


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_COMPONENTS", registry.components())
    torch.save({"net.weight": torch.ones(2, 2)}, tmp_path / "theirs.pt")
    return tmp_path / "theirs.pt"


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda _, checkpoint: checkpoint.tensors["absent"], r"Own\.read raised KeyError\('absent'\)"),
        (
            lambda _, checkpoint: checkpoint.tensors["net.weight"],
            "must return a StoredModel or None, not a Tensor",
        ),
    ],
)
def test_a_mistake_in_read_names_the_family(read, message, file):
    cafm.register("family")(type("Own", (), {"network": "MLP", "read": read, "__module__": __name__}))
    with pytest.raises(cafm.UsageError, match=message):
        cafm.load(file)


def test_an_unknown_file_or_format_suggests_an_import(file, tmp_path, capsys):
    assert main(["sample", str(file), f"--out={tmp_path}/out"]) == 2
    assert main(["export", str(FIXTURES / "run_v1"), "--format=lab"]) == 2
    assert capsys.readouterr().err.count("--import") == 2
