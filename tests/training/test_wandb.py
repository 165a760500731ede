"""The manual's way to mirror logs to Weights & Biases, offline."""

import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT
from tests.test_docs import blocks

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}


@pytest.mark.slow
def test_curves_and_previews_reach_an_offline_run(tmp_path):
    (script,) = (text for _, text in blocks(ROOT / "docs" / "training.md") if "wandb.init" in text)
    script = script.replace('fm.gin", ', 'fm.gin", ["STEPS=20", "Execution.log_every=10"], ')
    folders = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    environment = os.environ | OFFLINE | folders | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True, timeout=200)
    (run,) = (tmp_path / "wandb").glob("offline-run-*")
    (records,) = run.glob("*.wandb")
    assert records.read_bytes().count(b"generator/loss") >= 2
    assert list(run.glob("files/media/images/*.png"))
