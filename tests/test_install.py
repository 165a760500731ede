"""The built wheel, used from a folder that has a `components/` and a `gin/` of its own."""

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


@pytest.mark.slow
def test_the_quick_start_runs_from_the_wheel(tmp_path):
    source, site, project = (tmp_path / name for name in ("source", "site", "project"))
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--quiet"]
    subprocess.run([*pip, f"--target={site}", source], check=True)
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
    assert "fm_logit_normal" in subprocess.check_output(
        [sys.executable, site / "bin" / "cafm", *command], **options
    )
    assert (project / "runs" / "quickstart+mine" / "samples.png").exists()
