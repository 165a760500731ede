"""cafm as pip installs it, used from a folder that has a `components/` and a `gin/` of its own."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT

CURVE = """
import cafm

@cafm.register("curve")
class Flat:
    def __call__(self, step):
        return 1e-3
"""
SHORT = ["STEPS=20", "WARMUP=2", "REFERENCE=None", "Execution.previews=10", "fm/Optimizer.rate=@Flat()"]


PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def as_wheel(source):
    subprocess.run([*PIP, "wheel", *OFFLINE, f"--wheel-dir={source.parent}", source], check=True)
    (wheel,) = source.parent.glob("*.whl")
    return wheel


def as_git_url(source):
    git = [
        "git",
        "-C",
        source,
        "-c",
        "user.name=cafm",
        "-c",
        "user.email=cafm@localhost",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "--message=Everything"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("packaged", [as_wheel, as_git_url])
def test_the_quick_start_runs_outside_the_checkout(packaged, tmp_path):
    source, site, project = (tmp_path / name for name in ("source", "site", "project"))
    shutil.copytree(
        ROOT,
        source,
        symlinks=True,
        ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"),
    )
    subprocess.run([*PIP, "install", *OFFLINE, f"--target={site}", packaged(source)], check=True)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "cafm"}

    for name, text in {"components/mine.py": CURVE, "gin/mine.gin": "import components.mine"}.items():
        (project / name).parent.mkdir(parents=True)
        (project / name).write_text(text)
    command = [
        "train",
        "--gin=gin/quickstart.gin",
        "--gin=gin/mine.gin",
        *(f"--set={text}" for text in SHORT),
    ]
    options = {"cwd": project, "env": {**os.environ, "PYTHONPATH": str(site)}, "text": True}
    assert str(site) in subprocess.check_output([sys.executable, "-c", "import cafm; print(cafm)"], **options)
    assert "fm_control" in subprocess.check_output(
        [sys.executable, site / "bin" / "cafm", *command], **options
    )
    example = [sys.executable, site / "bin" / "cafm", "check", "--gin=examples/unet.gin"]
    assert "Ready to train" in subprocess.check_output(example, **options)
    assert (site / "cafm" / "examples" / "slurm.sbatch").is_file()
    assert (project / "runs" / "quickstart+mine" / "samples.png").exists()
