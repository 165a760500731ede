"""LoRA at full size on a GPU without data: it fits the card that the manual names, as `cafm check` says."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.helpers import ROOT


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or not torch.version.cuda, reason="needs Linux and a CUDA build of torch"
)
def test_z_image_fits_24_gib(tmp_path):
    """It has the least room of the models in the manual's table."""
    done = subprocess.run(
        [sys.executable, "-m", "tests.fake_cuda.adapters", "zimage"],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "CAFM_CACHE": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    gib = json.loads(done.stdout.splitlines()[-1])
    context = 1  # that the GPU's driver takes
    assert max(gib[phase] for phase in ("encoding", "generator", "discriminator", "preview")) < 24 - context
    assert gib["discriminator"] == pytest.approx(gib["state"] + gib["activations"], rel=0.1)
