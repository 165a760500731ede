import subprocess
import sys
import tomllib

import cafm
from cafm.utils.errors import EXTRAS
from tests.helpers import ROOT

FORWARD_MODE = """
import torch
from cafm.derivatives.operators import pushforward
pushforward(lambda x: (x.sin(),), (torch.ones(1),), (torch.ones(1, 1),))
"""


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, check=True)


def test_messages_name_the_packages_that_the_extras_declare():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = {name: set(packages) for name, packages in project["optional-dependencies"].items()}
    del declared["dev"]
    assert {
        name: set(packages) - set(project["dependencies"]) for name, packages in EXTRAS.items()
    } == declared


def test_the_version_is_shown_without_importing_torch():
    result = python("-X", "importtime", "-m", "cafm", "--version")
    assert result.stdout == f"cafm {cafm.__version__}\n"
    assert "torch" not in result.stderr.split()


def test_forward_mode_passes_on_no_warning_about_torchs_own_code():
    assert "torch.jit.script" not in python("-c", FORWARD_MODE).stderr
