"""Each diffusers family on a GPU without data: no mixed devices or types, and text encoders that leave."""

import os
import subprocess
import sys

import pytest
import torch

from tests.helpers import ROOT
from tests.pipelines import NAMES


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or not torch.version.cuda, reason="needs Linux and a CUDA build of torch"
)
def test_every_family_trains_and_samples_in_bf16(tiny, tmp_path):
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "tests.fake_cuda.families",
            *(tiny(name) for name in NAMES if name != "klein"),
        ],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "CAFM_CACHE": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
