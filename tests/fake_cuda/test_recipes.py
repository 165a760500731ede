"""Each recipe at full size on a GPU without data: no mixed devices, and the memory that `cafm check` says."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.helpers import ROOT
from tests.test_recipes import RECIPES

FILES = [*(name for name in RECIPES if name != "zimage"), "zimage/fm", "zimage/cafm"]


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or not torch.version.cuda, reason="needs Linux and a CUDA build of torch"
)
@pytest.mark.parametrize("name", FILES)
def test_steps_samples_and_scores(name, tiny_pipeline, inception_weights, tmp_path):
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "tests.fake_cuda.rehearse",
            f"gin/{name}.gin",
            tiny_pipeline,
            inception_weights,
        ],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "CAFM_CACHE": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["scores"] == ["fid", "sfid", "is", "precision", "recall", "kid"]
    assert result["peak"] == pytest.approx(result["state"] + result["activations"], rel=0.15)
    # FSDP shards the state but not the activations, so these must be right by themselves too.
    assert result["peak"] - result["state"] == pytest.approx(result["activations"], rel=0.15)
